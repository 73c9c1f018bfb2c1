"""A loaded PixelLoss head."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from genexport.errors import InputError
from genexport.runtime.arrays import Array, Arrays
from genexport.runtime.bundle.signature import BATCH, Signature, require_signatures
from genexport.runtime.bundle.value_checks import whole_number
from genexport.runtime.driver import Driver
from genexport.runtime.noise import generator, open_unit, require_noise
from genexport.runtime.pixelloss.pixels import PIXEL_MEAN, PIXEL_STD
from genexport.runtime.pixelloss.signatures import signatures

CACHE_VALUES = 32_768  # rows times width whose activations stay in a core's cache
MIN_ROWS_PER_CORE = 16  # rows that are worth waking another core for
GPU_ROWS = 65_536


class Draws(NamedTuple):
    """Sampled pixels, each (pixels, 3)."""

    pixels: Array  # normalised
    ids: Array  # 0 to 255
    log_probs: Array


_in_order_of_draws = itemgetter(*Draws._fields)


class PixelLossDriver(Driver):
    main_graph = "sample"

    @staticmethod
    def check_manifest(config: Mapping[str, Any], found: Mapping[str, Signature]) -> None:
        for key in ("c_channels", "width", "num_heads"):
            whole_number(config[key], key)
        require_signatures(found, signatures(config["c_channels"], found["sample"].ranges[BATCH].most))

    def predict(self, target: Array, cond_list: Sequence[Array]) -> tuple[Array, Array]:
        """Normalised pixels (batch, 3) or (batch, 3, 1, 1) -> logits (batch, 3, 256) and levels (batch, 3)."""
        arrays, (logits, ids) = self._predict(target, cond_list, ("logits", "ids"))
        return arrays.returned(logits), arrays.returned(ids)

    def forward(self, target: Array, cond_list: Sequence[Array]) -> Array:
        """The loss of eval mode: the mean negative log-likelihood per channel."""
        arrays, (losses,) = self._predict(target, cond_list, ("loss",))
        return arrays.returned(losses.mean())

    __call__ = forward

    def sample(
        self,
        cond_list: Sequence[Array],
        temperature: Any,
        cfg: Any,
        filter_threshold: Any = 0,
        seed: int | None = None,
        noise: Array = None,
    ) -> Array:
        """Normalised pixels (pixels, 3). The temperature multiplies the logits.

        With cfg != 1, the second half of the conditions is the unconditional one.
        """
        return self.draw(cond_list, temperature, cfg, filter_threshold, seed, noise).pixels

    def draw(
        self,
        cond_list: Sequence[Array],
        temperature: Any,
        cfg: Any,
        filter_threshold: Any = 0,
        seed: int | None = None,
        noise: Array = None,
    ) -> Draws:
        """`sample`, with each level and its log-probability."""
        arrays, cond = self._condition(cond_list)
        cfg = finite_setting(cfg, "cfg")
        settings = [
            finite_setting(temperature, "temperature"),
            cfg,
            finite_setting(filter_threshold, "filter_threshold"),
        ]
        cond = branches(cond, cfg)
        pixels = cond.shape[1]
        if noise is None or seed is not None:
            noise = arrays.move(open_unit(generator(seed, noise).random((pixels, 3))))
        else:
            noise = arrays.floats(noise, "noise")
            require_noise(noise, (pixels, 3), uniform_columns=3)
        per_pixel = arrays.move(np.array(settings, np.float32).repeat(pixels)).reshape(3, pixels)
        inputs = {
            "cond": cond,
            "noise": noise,
            "temperature": per_pixel[0],
            "cfg": per_pixel[1],
            "filter_threshold": per_pixel[2],
        }
        return self.sample_rows(arrays, inputs)

    def sample_rows(self, arrays: Arrays, inputs: dict[str, Array]) -> Draws:
        """The sampling graph on checked inputs, in which every pixel has its own settings."""
        outputs = self._in_pieces("sample", arrays, inputs, Draws._fields, rows_each=len(inputs["cond"]))
        if arrays.xp.count_nonzero(arrays.xp.isnan(outputs["log_probs"])):
            raise InputError(
                "Sampling gave NaN: the conditions or settings are too large for this model and precision."
            )
        return Draws(*map(arrays.returned, _in_order_of_draws(outputs)))

    def as_module(self) -> Any:
        """An nn.Module that replaces the head inside a FractalGen."""
        from genexport.runtime.pixelloss.torch_module import ExportedHead

        return ExportedHead(self)

    def checked_conditions(self, cond: Array, arrays: Arrays) -> Array:
        cond = arrays.floats(cond, "The condition")
        channels = self.config["c_channels"]
        if cond.ndim != 2 or cond.shape[1] != channels or not len(cond):
            raise InputError(
                f"The condition has shape {tuple(cond.shape)}; expected (rows, {channels}), with at least one row."
            )
        return cond

    def _condition(self, cond_list: Sequence[Array]) -> tuple[Arrays, Array]:
        if not isinstance(cond_list, list | tuple) or not cond_list:
            raise InputError("cond_list is a list whose first item is the (rows, channels) condition: pass [cond].")
        arrays = self.arrays(cond_list[0])
        return arrays, self.checked_conditions(cond_list[0], arrays)

    def _predict(self, target: Array, cond_list: Sequence[Array], names: Sequence[str]) -> tuple[Arrays, list[Array]]:
        arrays, cond = self._condition(cond_list)
        target = arrays.floats(target, "target")
        if tuple(target.shape) not in ((len(cond), 3), (len(cond), 3, 1, 1)):
            raise InputError(f"target has shape {tuple(target.shape)}; expected ({len(cond)}, 3): one pixel a row.")
        target = target.reshape(-1, 3)
        mean, std = (arrays.move(np.array(values, np.float32)) for values in (PIXEL_MEAN, PIXEL_STD))
        levels = ((target * std + mean) * 255).round()
        outside = (levels < 0) | (levels > 255)
        if outside.any():
            raise InputError(
                f"target holds a pixel of level {float(levels[outside][0]):g}, outside 0…255. "
                f"Pixels are normalised: (level / 255 - mean) / std."
            )
        outputs = self._in_pieces("predict", arrays, {"target": target, "cond": cond}, names, rows_each=1)
        return arrays, [outputs[name] for name in names]

    @cached_property
    def _piece_rows(self) -> int:
        if self.device == "cuda":
            return GPU_ROWS
        one_core = max(CACHE_VALUES // int(self.config["width"]), 256)  # fewer would read the weights too often
        return one_core if self.workers > 1 or self.threads == 1 else 4 * one_core

    def _in_pieces(
        self, graph: str, arrays: Arrays, inputs: dict[str, Array], names: Sequence[str], rows_each: int
    ) -> dict[str, Array]:
        """At least the named outputs."""
        session = self.session(graph, one_core=True)
        batch = inputs["cond"].shape[-2]
        rows = batch * rows_each
        count = math.ceil(rows / self._piece_rows)
        if rows >= MIN_ROWS_PER_CORE * self.workers:
            count += -count % self.workers  # up to a multiple, so that every core gets as many
        if count == 1:
            return session.run(inputs)

        def work(i: int) -> list[Array]:
            outputs = session.run(self.signatures[graph].rows(inputs, batch * i // count, batch * (i + 1) // count))
            return [outputs[name] for name in names]

        columns = zip(*self.spread(work, range(count)), strict=True)
        return {name: arrays.join(list(parts)) for name, parts in zip(names, columns, strict=True)}


def branches(cond: Array, cfg: float) -> Array:
    """(rows, channels) -> (1 or 2 branches, pixels, channels)."""
    if cfg != 1 and len(cond) % 2:
        raise InputError(
            f"With cfg={cfg:g} the conditions are two halves, conditional then unconditional, "
            f"so their number must be even, not {len(cond)}."
        )
    return cond.reshape(1 if cfg == 1 else 2, -1, cond.shape[1])


def finite_setting(value: Any, name: str) -> float:
    """A setting given as a number or a one-element array."""
    try:
        result = float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError):
        result = math.nan
    if not math.isfinite(result):
        raise InputError(f"{name} must be one finite number, not {value!r}.")
    return result
