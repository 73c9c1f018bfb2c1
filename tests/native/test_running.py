"""A native artifact in a process: its checks, its threads and its interruptions."""

import signal
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest

import genexport
from genexport.exporter.formats.native import second_core as sharing
from genexport.exporter.formats.native.program import SideBySide
from genexport.exporter.wavenet import generate
from genexport.runtime.sessions.native import library, second_core, session
from genexport.runtime.sessions.native.interface import INSTRUCTION_SETS, this_processor
from support import HEAD, TRAINED_VOICES, VOICE, checkpoint, edit_manifest, expected, put_hashes_right, random_wavenet

MEL = expected(VOICE)["generate_mel"]


def zeros(model, **sizes):
    return {port.name: np.zeros(port.sized(sizes), port.dtype) for port in model.signatures["generate"].inputs}


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x | {"state": x["state"][:, :-1]},
        lambda x: x | {"state": x["state"][:1]},
        lambda x: x | {"noise": x["noise"][:2]},
        lambda x: x | {"noise": x["noise"].astype(np.float16)},
        lambda x: x | {"noise": x["noise"].astype(">f4")},
        lambda x: x | {"noise": x["noise"][..., None]},
        lambda x: x | {"condition": x["condition"][..., 0]},
        lambda x: x | {"condition": x["condition"][:3], "noise": x["noise"][:3]},
        lambda x: x | {"condition": x["condition"][:0], "noise": x["noise"][:0]},
        lambda x: {name: y[:0] if name == "state" else y[:, :0] for name, y in x.items()},
        lambda x: {"state": x["state"]},
    ],
    ids=range(11),
)
def test_inputs_of_a_wrong_shape_or_type_are_refused(exported, change):
    model = genexport.load(exported(VOICE, "native"))
    with pytest.raises(genexport.InputError, match="refused these inputs"):
        model.session("generate").run(change(zeros(model, samples=4, batch=2)))


def test_a_session_takes_strided_arrays_and_more_samples_than_one_call(exported):
    model, random = genexport.load(exported(VOICE, "native")), np.random.default_rng(0)
    inputs = zeros(model, samples=1030, batch=3)
    inputs |= {name: random.random(inputs[name].shape, np.float32) for name in ("condition", "noise")}
    run = model.session("generate").run
    whole = run({name: np.asfortranarray(x) for name, x in inputs.items()})["audio"]
    first = run({name: x if name == "state" else x[:500] for name, x in inputs.items()})
    rest = run({name: first["next_state"] if name == "state" else x[500:] for name, x in inputs.items()})
    np.testing.assert_array_equal(whole, np.concatenate([first["audio"], rest["audio"]]))


def test_what_a_workspace_held_before_does_not_matter(exported):
    model = genexport.load(exported(VOICE, "native"), threads=1)
    before = model.generate_batch([MEL] * 3, seed=0)
    for graph in ("condition", "generate"):
        (workspace,) = model.session(graph).spare_workspaces
        workspace[:] = 255  # NaN as a float, and -1 as an index
    np.testing.assert_array_equal(model.generate_batch([MEL] * 3, seed=0), before)


def test_code_is_never_run_with_other_weights_or_shapes(copied):
    bundle = copied(HEAD, "native")
    (weights,) = bundle.glob("*.weights")
    sound = weights.read_bytes()
    weights.write_bytes(sound[:1000])
    put_hashes_right(bundle)
    with pytest.raises(genexport.InputError, match="not compiled for the weights"):
        genexport.load(bundle)

    def narrower(manifest):
        manifest["config"]["c_channels"] = 1
        for graph in manifest["artifacts"][0]["graphs"].values():
            next(port for port in graph["signature"]["inputs"] if port["name"] == "cond")["shape"][-1] = 1

    weights.write_bytes(sound)
    put_hashes_right(bundle)
    edit_manifest(bundle, narrower)
    with pytest.raises(genexport.InputError, match="other inputs and outputs"):
        genexport.load(bundle)


def test_the_order_of_a_manifests_keys_does_not_matter(copied, exported):
    def reverse(manifest):
        signature = manifest["artifacts"][0]["graphs"]["generate"]["signature"]
        signature["ranges"] = dict(reversed(signature["ranges"].items()))

    edit_manifest(bundle := copied(VOICE, "native"), reverse)
    edited, sound = (genexport.load(each).generate(MEL, seed=0) for each in (bundle, exported(VOICE, "native")))
    np.testing.assert_array_equal(edited, sound)


def test_native_code_is_preferred_at_equal_precision_only(copied):
    bundle = copied(HEAD)
    genexport.export("pixelloss", checkpoint(HEAD), "native", bundle, precision="fp16")
    assert genexport.load(bundle).format == "onnx"
    genexport.export("pixelloss", checkpoint(HEAD), "native", bundle)
    assert (genexport.load(bundle).format, genexport.load(bundle).precision) == ("native", "fp32")


@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize("small_tap", [0, generate.SMALL_TAP], ids=["halved", "ahead"])
def test_a_second_core_changes_no_bit(tmp_path, monkeypatch, small_tap, precision):
    """The limits are lowered, so that a small model shares all the work that a large one would."""
    monkeypatch.setattr(generate, "SMALL_TAP", small_tap)
    monkeypatch.setattr(session, "WORTH_A_HELPER", 0)
    monkeypatch.setattr(second_core, "LEAST_SHARE", 0)
    monkeypatch.setattr(sharing, "LEAST_JOB", 1)
    monkeypatch.setattr(sharing, "LEAST_TO_HALVE", 1)
    jobs = []

    class Noted(SideBySide):
        def __init__(self, **parts):
            super().__init__(**parts)
            jobs.append(self)

    monkeypatch.setattr(sharing, "SideBySide", Noted)
    sizes = {"layers": 12, "stacks": 2, "residual_channels": 21, "gate_channels": 134, "skip_out_channels": 67}
    model = random_wavenet(1, **sizes, upsample_scales=(4, 4))
    bundle = genexport.export("wavenet", model, "native", tmp_path, precision=precision)
    assert {job.is_urgent for job in jobs} == ({False, True} if small_tap else {False})

    mel = np.random.default_rng(0).random((model.cin_channels, 200), np.float32)
    speaker = 0 if model.config.n_speakers else None
    alone, helped = (genexport.load(bundle, threads=n).rollout([mel], seed=0, speaker=speaker)[0] for n in (1, 2))
    np.testing.assert_array_equal(alone, helped)
    assert not [thread for thread in threading.enumerate() if thread.name == "genexport helper"]


def test_a_model_too_small_to_share_has_no_helper(exported):
    assert genexport.load(exported(VOICE, "native"), threads=2).session("generate").second_core is None


@pytest.mark.parametrize(("cores", "mels", "calls"), [(2, 1, [2]), (2, 3, [2]), (8, 3, [8] * 3), (8, 20, [1] * 8)])
def test_a_large_model_uses_every_core_although_a_call_takes_two(exported, monkeypatch, cores, mels, calls):
    """`calls` has the threads that each call's session was opened for."""
    monkeypatch.setattr("genexport.runtime.driver.CACHE_BYTES", 0)
    model, opened = genexport.load(exported(VOICE, "native"), threads=cores), []
    session_for = model.session

    def noted(graph, one_core):
        if graph == "generate":
            opened.append(1 if one_core else cores)
        return session_for(graph, one_core)

    monkeypatch.setattr(model, "session", noted)
    model.generate_batch([MEL] * mels)
    assert opened == calls


def test_the_helper_rests_ever_longer_while_the_cores_are_busy(exported, monkeypatch):
    clocks = SimpleNamespace(now=0.0, monotonic=lambda: clocks.now, thread_time=lambda: clocks.now * clocks.share)
    monkeypatch.setattr(second_core, "time", clocks)
    core = second_core.SecondCore(genexport.load(exported(VOICE, "native")).session("generate").library)

    def helped(share):
        """One call, in which the threads get this share of a core."""
        clocks.share = share
        with core.mailbox() as mailbox:
            clocks.now += 0.04
        return bool(mailbox)

    assert sum(helped(0.5) for _ in range(1000)) <= 20
    clocks.now += second_core.LONGEST_REST
    assert all(helped(0.95) for _ in range(5))


def test_every_instruction_set_of_this_processor_gives_the_same_bits(exported, monkeypatch):
    features = library.processor_features()
    usable = [each for each in INSTRUCTION_SETS[this_processor()] if features >= set(each.features)]
    if len(usable) < 2:
        pytest.skip("needs a processor with AVX-512 and VNNI")
    mels = list(np.random.default_rng(0).normal(size=(7, 80, 2)))
    for voice, precision in ((1, "fp32"), (1, "fp16"), (1, "int8"), (0, "int8")):  # the last has wide inputs
        bundle, results = exported(TRAINED_VOICES[voice], "native", precision), []
        for each in usable:
            monkeypatch.setattr(library, "processor_features", lambda each=each: frozenset(each.features))
            model = genexport.load(bundle, threads=1)
            assert model.session("generate").library.instruction_set == each.name
            results.append([*model.rollout(mels[:1], seed=0), *model.rollout(mels, seed=0)])
        np.testing.assert_array_equal(*results)


def test_other_threads_run_during_a_call(exported):
    model = genexport.load(exported(TRAINED_VOICES[0], "native"), threads=1)
    generating, inputs = model.session("generate"), zeros(model, samples=1024, batch=64)
    entered, compiled_run, seen = threading.Event(), generating.library.run, []
    generating.library.run = lambda *arguments: (entered.set(), compiled_run(*arguments), seen.append("left"))[1]
    thread = threading.Thread(target=generating.run, args=[inputs])
    interval = sys.getswitchinterval()
    sys.setswitchinterval(100)  # so this thread can only run again if the call lets go of the GIL
    try:
        thread.start()
        entered.wait()
        seen.append("ran")
    finally:
        sys.setswitchinterval(interval)
    thread.join()
    assert seen == ["ran", "left"]


INTERRUPTED = """
import os, signal, sys, numpy as np, genexport
signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background inherits no handler
model = genexport.load(sys.argv[1], threads=2)
session = model.session("generate")
inputs = {p.name: np.zeros(p.sized({"samples": 1024, "batch": 1024}), p.dtype) for p in session.signature.inputs}
compiled_run = session.library.run
session.library.run = lambda *given: os.write(1, b"in\\n") and os.write(1, b"status %d\\n" % compiled_run(*given))
model.spread(session.run, [inputs] * int(sys.argv[2]))
"""


@pytest.mark.parametrize("workers", [1, 2])
def test_ctrl_c_stops_a_call_in_the_middle(exported, workers):
    command = [sys.executable, "-c", INTERRUPTED, exported(TRAINED_VOICES[0], "native"), str(workers)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        assert [process.stdout.readline() for _ in range(workers)] == ["in\n"] * workers
        time.sleep(0.2)
        process.send_signal(signal.SIGINT)
        out, err = process.communicate(timeout=120)
    assert "KeyboardInterrupt" in err and out == "status 2\n" * workers
