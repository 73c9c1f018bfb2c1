name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test-and-build:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      - uses: actions/setup-node@v4
        with:
          node-version: 20
      # `genexport build` decides for itself what in here is out of date.
      - uses: actions/cache@v4
        with:
          path: artifacts
          key: artifacts-${{ github.sha }}
          restore-keys: artifacts-
      - run: .ci/run
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: artifacts
          path: artifacts

  # To enable it, set the repository variable GPU_RUNNER to the label of a runner with a GPU.
  gpu:
    if: ${{ vars.GPU_RUNNER != '' && github.event_name == 'push' }}
    needs: test-and-build
    runs-on: ${{ vars.GPU_RUNNER }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          name: artifacts
          path: artifacts
      - run: python3 -m venv .venv && .venv/bin/pip install '.[test,tensorrt]'
      - run: .venv/bin/pytest -m gpu
      - run: .venv/bin/genexport validate --device cuda
      - run: .venv/bin/genexport bench --device cuda --json bench.json
      - uses: actions/upload-artifact@v4
        with:
          name: gpu-benchmark
          path: bench.json
