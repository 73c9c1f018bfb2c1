"""Everything that defines a WaveNet, apart from its weights."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from genexport.errors import InputError
from genexport.runtime.wavenet.limits import MAX_DILATION, MAX_HOP, MAX_KERNEL, MAX_LAYERS, WAVENET_FAMILIES

DEEMPHASIS = 0.85

AMPHION_KEYS = {
    "OUT_CHANNELS": "out_channels",
    "INPUT_DIM": "cin_channels",
    "RESIDUAL_CHANNELS": "residual_channels",
    "LAYERS": "layers",
    "STACKS": "stacks",
    "GATE_CHANNELS": "gate_channels",
    "KERNEL_SIZE": "kernel_size",
    "SKIP_OUT_CHANNELS": "skip_out_channels",
    "DROPOUT": "dropout",
    "UPSAMPLE_SCALES": "upsample_scales",
    "MEL_FRAME_PAD": "cin_pad",
}


def receptive_field_size(
    total_layers: int, num_cycles: int, kernel_size: int, dilation: Callable[[int], int] = lambda x: 2**x
) -> int:
    """How many input samples one output sample depends on."""
    if num_cycles < 1 or total_layers % num_cycles:
        raise InputError(f"{total_layers} layers cannot be divided into {num_cycles} stacks.")
    per_cycle = total_layers // num_cycles
    return 1 + (kernel_size - 1) * num_cycles * sum(dilation(i) for i in range(per_cycle))


@dataclass(frozen=True)
class WaveNetConfig:
    """Sizes and arithmetic, under r9y9's names."""

    family: str
    layers: int
    stacks: int
    residual_channels: int
    gate_channels: int
    skip_out_channels: int
    out_channels: int
    kernel_size: int = 3
    cin_channels: int = 80
    cin_pad: int = 0
    upsample_scales: tuple[int, ...] = (4, 4, 4, 4)
    freq_axis_kernel_size: int = 3  # r9y9-0.1 only
    n_speakers: int = 0
    gin_channels: int = 0
    legacy: bool = False
    input_type: str = "raw"  # or mulaw, or mulaw-quantize for one-hot classes
    quantize_channels: int = 65536
    output_distribution: str = "Logistic"
    log_scale_min: float | None = None
    postprocess: str = ""
    global_gain_scale: float = 1.0
    sample_rate: int | None = None
    dropout: float = 0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "upsample_scales", tuple(self.upsample_scales))
        if not self.scalar_input:
            object.__setattr__(self, "quantize_channels", self.out_channels)
        elif self.out_channels == 2:
            object.__setattr__(self, "output_distribution", "Normal")
        if self.family not in WAVENET_FAMILIES:
            raise InputError(f"family is {self.family!r}; it must be one of {', '.join(WAVENET_FAMILIES)}.")
        if self.stacks < 1 or self.layers % self.stacks:
            raise InputError(f"stacks is {self.stacks}, which does not divide the {self.layers} layers.")
        for name, value, limit in (
            ("layer count", self.layers, MAX_LAYERS),
            ("largest dilation", 2 ** (self.layers // self.stacks - 1), MAX_DILATION),
            ("hop", self.hop_size, MAX_HOP),
            ("kernel size", self.kernel_size, MAX_KERNEL),
        ):
            if value > limit:
                raise InputError(
                    f"The {name} is {value:,} ({self.layers} layers, stacks={self.stacks}); the limit is {limit:,}."
                )
        if self.kernel_size < 2 or self.gate_channels % 2:
            raise InputError(
                f"A WaveNet needs a kernel of 2 or more and an even gate width, "
                f"not {self.kernel_size} and {self.gate_channels}."
            )
        if self.scalar_input and self.out_channels != 2 and self.out_channels % 3:
            raise InputError(
                f"{self.out_channels} output channels are neither one Gaussian (2) nor a mixture (3 each)."
            )

        for setting, used, families in (
            ("legacy", self.legacy, ["r9y9-0.1"]),
            ("log_scale_min", self.log_scale_min is not None, ["r9y9-0.1"]),
            ("postprocess", self.deemphasis, ["r9y9-0.2"]),
            ("global_gain_scale", self.gain != 1, ["r9y9-0.2"]),
            ("output_distribution", self.output_distribution == "Normal" and self.out_channels > 2, ["r9y9-0.2"]),
            ("input_type", self.input_type == "mulaw", ["r9y9-0.1", "r9y9-0.2"]),
            ("cin_pad", self.cin_pad, ["amphion", "r9y9-0.2"]),
        ):
            if used and self.family not in families:
                raise InputError(f"{setting}={getattr(self, setting)} does not apply to the {self.family} family.")

    @classmethod
    def from_amphion(cls, cfg: Any) -> "WaveNetConfig":
        """From the object that Amphion's constructor takes."""
        values = {ours: getattr(cfg.VOCODER, theirs) for theirs, ours in AMPHION_KEYS.items()}
        if not cfg.VOCODER.SCALAR_INPUT:
            values["input_type"] = "mulaw-quantize"
        return cls("amphion", sample_rate=getattr(getattr(cfg, "preprocess", None), "sample_rate", None), **values)

    @property
    def scalar_input(self) -> bool:
        return self.input_type != "mulaw-quantize"

    @property
    def in_channels(self) -> int:
        return 1 if self.scalar_input else self.out_channels

    @property
    def hop_size(self) -> int:
        return math.prod(self.upsample_scales)

    @property
    def dilations(self) -> list[int]:
        return [2 ** (i % (self.layers // self.stacks)) for i in range(self.layers)]

    @property
    def receptive_field(self) -> int:
        return receptive_field_size(self.layers, self.stacks, self.kernel_size)

    @property
    def skip_scales(self) -> list[float]:
        """The weight of each layer in the skip sum."""
        if self.family != "r9y9-0.1":
            return [self.layers**-0.5] * self.layers
        if not self.legacy:
            return [1.0] * self.layers
        # s = (s + skip) * sqrt(1/2) at every layer but the first
        return [0.5 ** ((self.layers - max(i, 1)) / 2) for i in range(self.layers)]

    @property
    def mu(self) -> int:
        return self.quantize_channels if self.family == "r9y9-0.1" else self.quantize_channels - 1

    @property
    def first_draw(self) -> int:
        """The input at time 0: silence, as a value or a class."""
        return 0 if self.scalar_input else self.mu // 2

    @property
    def deemphasis(self) -> float:
        return DEEMPHASIS if self.postprocess == "inv_preemphasis" else 0.0

    @property
    def gain(self) -> float:
        return self.global_gain_scale if self.global_gain_scale > 0 else 1.0
