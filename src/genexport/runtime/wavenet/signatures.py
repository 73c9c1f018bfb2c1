"""The signatures of WaveNet's graphs, which follow from its config."""

import math
from collections.abc import Mapping
from typing import Any

from genexport.registry import MAX_BATCH
from genexport.runtime.bundle.signature import BATCH, SAMPLES, Port, Range, Signature, require_signatures
from genexport.runtime.bundle.value_checks import of_type, one_of, require, whole_number
from genexport.runtime.wavenet.geometry import MAX_CALL_SAMPLES, Geometry, look_back
from genexport.runtime.wavenet.limits import MAX_DILATION, MAX_HOP, MAX_KERNEL, MAX_LAYERS, WAVENET_FAMILIES

RESULT_TYPES = {"audio": "float32", "draws": "float32", "choices": "int64", "log_probs": "float32"}
# A row of state starts with these: whether it has started, its last draw and its last audio. The histories follow.
STATE_SCALARS = 3


def signatures(
    config: Mapping[str, Any], max_batch: int, stride: int, host_loop: bool, whole_windows: bool
) -> dict[str, Signature]:
    """By graph. `stride` and `host_loop` are those of `generate`. With `whole_windows`, `frames` is fixed."""
    bands = config["cin_channels"]
    pad = config["cin_pad"]
    batch = Range(1, 1, max_batch)
    state_shape = (BATCH, STATE_SCALARS + look_back(config) * config["residual_channels"])

    def stateful(inputs: list[Port], outputs: list[Port], stride: int, host_loop: bool) -> Signature:
        return Signature(
            (*inputs, Port("state", state_shape)),
            (*outputs, Port("next_state", state_shape)),
            {BATCH: batch, SAMPLES: Range(stride, MAX_CALL_SAMPLES, MAX_CALL_SAMPLES)},
            {"state": "next_state"},
            stride,
            host_loop,
            opaque_state=True,
        )

    window = Geometry(config["family"], pad, tuple(config["upsample_scales"])).window_frames
    mel = [Port("mel", (BATCH, bands, "frames")), Port("mask", (BATCH, "frames"))]
    speaker = [Port("speaker", (BATCH,), "int64")] if config["n_speakers"] else []
    condition = Port("condition", (SAMPLES, BATCH, bands + config["gin_channels"]))
    x = Port("x", (SAMPLES, BATCH, config["out_channels"] if config["input_type"] == "mulaw-quantize" else 1))
    logits = Port("logits", (SAMPLES, BATCH, config["out_channels"]))
    noise = Port("noise", (SAMPLES, BATCH, 2))
    drawn = [Port(name, (SAMPLES, BATCH), dtype) for name, dtype in RESULT_TYPES.items()]
    frames = Range(window if whole_windows else 2 * pad + 1, window, window)
    return {
        "condition": Signature((*mel, *speaker), (condition,), {BATCH: batch, "frames": frames}),
        "forward": stateful([x, condition], [logits], 1, host_loop=False),
        "generate": stateful([condition, noise], drawn, stride, host_loop),
    }


def check_manifest(config: Mapping[str, Any], found: Mapping[str, Signature]) -> None:
    one_of(config["family"], "family", WAVENET_FAMILIES)
    one_of(config["output_distribution"], "output_distribution", ("Logistic", "Normal"))
    layers = whole_number(config["layers"], "layers", 1, MAX_LAYERS)
    stacks = whole_number(config["stacks"], "stacks", 1, layers)
    require(2 ** (layers // stacks - 1) <= MAX_DILATION, "stacks", stacks, f"enough for dilations of {MAX_DILATION:,}")
    whole_number(config["kernel_size"], "kernel_size", 2, MAX_KERNEL)
    for key in ("residual_channels", "out_channels", "cin_channels"):
        whole_number(config[key], key)
    for key in ("n_speakers", "gin_channels"):
        whole_number(config[key], key, least=0)
    whole_number(config["cin_pad"], "cin_pad", 0, MAX_CALL_SAMPLES)
    if config["sample_rate"] is not None:
        whole_number(config["sample_rate"], "sample_rate", 1, 2**30)
    scales = of_type(config["upsample_scales"], "upsample_scales", list)
    require(0 < len(scales) <= 64, "upsample_scales", scales, "1 to 64 numbers")
    hop = math.prod(whole_number(scale, "an upsampling scale") for scale in scales)
    whole_number(hop, "the product of upsample_scales", 1, MAX_HOP)

    generate = found["generate"]
    one_of(generate.stride, "stride", [2**power for power in range(MAX_CALL_SAMPLES.bit_length())])
    max_batch = whole_number(generate.ranges[BATCH].most, "the largest batch", 1, MAX_BATCH)
    whole_windows = "frames" in found["condition"].fixed_sizes
    require_signatures(found, signatures(config, max_batch, generate.stride, generate.host_loop, whole_windows))
