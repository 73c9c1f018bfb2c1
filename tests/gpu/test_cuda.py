"""The real checks on a GPU. A format whose library is missing is skipped, with the reason."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import genexport
from genexport.exporter.formats.tensorrt import choose_library
from genexport.exporter.graph import Capabilities, Plan
from genexport.reference.checkpoints.loader import Source
from genexport.registry import FORMATS, MODELS, resolve
from genexport.runtime.bundle.folder import Bundle
from genexport.runtime.sessions.cuda import Cuda
from genexport.runtime.sessions.tensorrt import EngineRunner
from support import (
    DIGITS,
    FRACTALS,
    HEAD,
    HEADS,
    ROOT,
    SPEAKERS,
    VOICE,
    WAVENETS,
    Unbatched,
    assert_conforms,
    checkpoint,
    expected,
    model_of,
)

pytestmark = pytest.mark.gpu


def on_gpu(x):
    return torch.as_tensor(x, device="cuda")


def eager_of(case):
    return resolve(MODELS[model_of(case)].loader)().load(Source(checkpoint(case))).module


@pytest.fixture(params=["torchscript", "onnx", "tensorrt"])
def format(request):
    try:
        details = {"library": choose_library(None).name} if request.param == "tensorrt" else {}
    except genexport.UnavailableError as error:
        pytest.skip(str(error))
    if obstacle := resolve(FORMATS[request.param].session).obstacle("cuda", details):
        pytest.skip(obstacle)
    return request.param


@pytest.mark.parametrize("case", WAVENETS + HEADS + FRACTALS)
def test_eager_on_cuda_agrees_with_upstream(case):
    from genexport.validation.checks.harness import exact_arithmetic

    eager = eager_of(case).cuda()
    with exact_arithmetic():
        assert_conforms(case, Unbatched(eager) if case in WAVENETS else eager, on_gpu)


@pytest.mark.parametrize("case", WAVENETS + HEADS + FRACTALS)
def test_artifacts_on_cuda_agree_with_upstream_and_with_eager_on_cuda(exported, format, case):
    bundle = exported(case, format)
    record = Bundle(bundle).manifest.artifacts[0].validation
    assert (record.status, record.validated_on, record.devices["cuda"].eager_device) == ("passed", ["cuda"], "cuda")
    model = genexport.load(bundle, device="cuda")
    for convert in (np.asarray, on_gpu, on_gpu):  # the later runs are replays
        assert_conforms(case, model, convert)


@pytest.mark.parametrize("case", ["wavenet-speech-mixture", HEAD, DIGITS])
def test_fp16_passes_its_gate_in_real_fp16(exported, format, case):
    record = Bundle(exported(case, format, "fp16")).manifest.artifacts[0].validation
    assert record.validated_on == ["cuda"] and set(record.checks.values()) == {"passed"}


def test_cuda_tensors_stay_on_the_device(exported, format, monkeypatch):
    voice, head = (genexport.load(exported(case, format), device="cuda") for case in (VOICE, HEAD))
    mel, cond = on_gpu(expected(VOICE)["generate_mel"]), on_gpu(expected(HEAD)["cond"])
    for method in ("cpu", "numpy", "__array__"):
        monkeypatch.setattr(torch.Tensor, method, lambda *arguments: pytest.fail("a tensor went to the host"))
    with torch.autocast("cuda"), torch.inference_mode():
        outputs = [head.as_module().sample([cond], 1.0, on_gpu([2.0])) for _ in range(3)]
    outputs += [voice.generate(mel, seed=0), voice.generate(mel.tile(60), parallel=True), *voice.stream([mel], seed=0)]
    assert {(y.device.type, y.dtype) for y in outputs} == {("cuda", torch.float32)}


def test_threads_share_a_model(exported, format):
    model, mel = genexport.load(exported(VOICE, format), device="cuda"), np.tile(expected(VOICE)["generate_mel"], 3)
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda seed: model.generate(mel, seed=seed), range(8)))
    np.testing.assert_array_equal(together, [model.generate(mel, seed=seed) for seed in range(8)])


RECIPE = """
    import torch
    from genexport import Recipe

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.gru = torch.nn.Conv1d(64, 64, 3), torch.nn.GRU(64, 64, batch_first=True)

        def forward(self, x):
            return self.gru(self.conv(x).transpose(1, 2))[0] @ torch.eye(64)

    recipe = Recipe(lambda weights: Net(), lambda module, batch: {"x": torch.randn(batch, 64, 20)})
"""


def test_a_recipe_runs_on_cuda_as_exactly_as_it_was_validated(users_code, format):
    module, x = users_code("mine", RECIPE).Net(), torch.randn(32, 64, 20)
    model = genexport.load(genexport.export("mine:recipe", module, format, "b"), device="cuda")
    for _ in range(3):  # the later runs are replays
        torch.testing.assert_close(model(x.cuda()).cpu(), module(x), atol=2e-5, rtol=0)
    assert torch.backends.cudnn.allow_tf32  # the caller's setting is as it was


@pytest.mark.parametrize("case", [SPEAKERS, HEAD])
def test_aoti_on_cuda(tmp_path, case):
    genexport.export(model_of(case), checkpoint(case), "aoti", tmp_path, device="cuda")
    for convert in (np.asarray, on_gpu):
        assert_conforms(case, genexport.load(tmp_path), convert)


def test_each_device_gets_a_record_of_its_own(copied, format):
    if format == "tensorrt":
        pytest.skip("engines have only one device")
    assert genexport.validate(bundle := copied(HEAD, format), "cpu").passed
    assert Bundle(bundle).manifest.artifacts[0].validation.validated_on == ["cuda", "cpu"]


def test_a_cuda_package_stands_beside_the_cpu_one(tmp_path):
    for device in ("cpu", "cuda"):
        genexport.export("pixelloss", checkpoint(HEAD), "aoti", tmp_path, device=device)
    for device in ("cpu", "cuda"):
        model = genexport.load(tmp_path, device=device)
        assert model.artifact.variant.startswith(device)
        assert_conforms(HEAD, model)
        assert genexport.validate(tmp_path, device).passed


def test_a_recipes_state_comes_back_from_the_gpu(users_code, format):
    sampler = users_code("sampler", (ROOT / "examples" / "recurrent_sampler.py").read_text())
    bundle = genexport.export("sampler:recipe", sampler.Sampler(16), format, "b")
    tokens = genexport.load(bundle, device="cuda").generate(5, seed=0)["token"]
    assert isinstance(tokens, np.ndarray) and tokens.shape == (5, 1)


class TorchContext:
    """Stands in for an execution context, with PyTorch's kernels on the stream and the buffers that it is given."""

    def __init__(self, graph):
        self.module, self.signature, self.shapes, self.addresses = graph.module.cuda(), graph.signature, {}, {}

    def set_input_shape(self, name, shape):
        return self.shapes.update({name: shape}) is None

    def set_tensor_address(self, name, address):
        return self.addresses.update({name: address}) is None

    def get_tensor_shape(self, name):
        port = next(port for port in self.signature.outputs if port.name == name)
        return port.sized({"samples": 1, "batch": self.shapes["state"][0]})

    def view(self, port, shape):
        interface = {"shape": shape, "typestr": np.dtype(port.dtype).str, "data": (self.addresses[port.name], False)}
        return torch.as_tensor(
            type("View", (), {"__cuda_array_interface__": interface | {"version": 2}})(), device="cuda"
        )

    def execute_async_v3(self, stream):
        if getattr(self, "viewed", None) != self.shapes:
            self.viewed = dict(self.shapes)
            self.inputs = [self.view(port, self.shapes[port.name]) for port in self.signature.inputs]
            self.outputs = [self.view(port, self.get_tensor_shape(port.name)) for port in self.signature.outputs]
        with torch.cuda.stream(torch.cuda.ExternalStream(stream)):
            for buffer, y in zip(self.outputs, self.module(*self.inputs), strict=True):
                buffer.copy_(y)
        return True


@pytest.mark.parametrize("convert", [np.asarray, on_gpu])
def test_the_engine_runners_cuda_calls(convert):
    """Real allocation, copies, capture and replay around a stand-in. It says nothing about an engine."""
    graphs = resolve(MODELS["wavenet"].graphs)
    plans = [Plan(max_batch=3, can=Capabilities(loop=loop)) for loop in (False, True)]
    stepped, looped = (graphs(eager_of(VOICE), plan)[2] for plan in plans)
    runner, random = EngineRunner(Cuda(), TorchContext(stepped), stepped.signature), np.random.default_rng(0)
    inputs = {
        port.name: random.random(port.sized({"samples": 256, "batch": 5}), np.float32)
        for port in looped.signature.inputs
    }
    inputs["state"] *= 0
    state, pieces = convert(inputs["state"]), []
    for cut in (slice(0, 195), slice(195, 256)):
        outputs = runner.run({name: convert(inputs[name][cut]) for name in ("condition", "noise")} | {"state": state})
        state, pieces = outputs["next_state"], [*pieces, torch.as_tensor(outputs["audio"]).cpu()]
    assert any(runner.graphs.values())
    torch.testing.assert_close(
        torch.cat(pieces), looped.module(*map(torch.tensor, inputs.values()))[0], atol=1e-4, rtol=0
    )
