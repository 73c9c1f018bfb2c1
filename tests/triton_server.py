"""The real tritonserver on loopback. TRITON_VENV names a virtual environment that holds nvidia-pytriton."""

import os
import shutil
import socket
import subprocess
import sysconfig
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def serving(repository):
    """Yields the gRPC address."""
    import tritonclient.grpc
    from tritonclient.utils import InferenceServerException

    venv, address = Path(os.environ["TRITON_VENV"]).resolve(), f"127.0.0.1:{_free_port()}"
    home = next(venv.glob("lib/python*/site-packages/pytriton/tritonserver"))
    stubs = home / "python_backend_stubs" / home.parents[2].name.removeprefix("python")
    shutil.copytree(stubs, home / "backends" / "python", dirs_exist_ok=True)
    environment = os.environ | {
        "PATH": f"{venv / 'bin'}:{os.environ['PATH']}",
        "LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR"),
    }
    options = {
        "model-repository": repository,
        "backend-directory": home / "backends",
        "grpc-address": "127.0.0.1",
        "grpc-port": address.split(":")[1],
        "allow-http": "false",
        "allow-metrics": "false",
    }
    with tempfile.TemporaryFile("w+") as log, tritonclient.grpc.InferenceServerClient(address) as client:
        command = [home / "bin" / "tritonserver", *(f"--{key}={value}" for key, value in options.items())]
        server = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
        try:
            deadline, ready = time.monotonic() + 120, False
            while not ready and server.poll() is None and time.monotonic() < deadline:
                time.sleep(0.2)
                with suppress(InferenceServerException):
                    ready = client.is_server_ready()
            log.seek(0)
            assert ready, log.read()[-3000:]
            yield address
        finally:
            server.terminate()
            server.wait()


def tensors(**arrays):
    import numpy as np
    import tritonclient.grpc
    from tritonclient.utils import np_to_triton_dtype

    inputs = []
    for name, x in arrays.items():
        x = np.array([[x]], np.float32 if isinstance(x, float) else np.int64) if np.isscalar(x) else x
        inputs.append(tritonclient.grpc.InferInput(name, x.shape, np_to_triton_dtype(x.dtype)).set_data_from_numpy(x))
    return inputs
