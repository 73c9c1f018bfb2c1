"""Callers' arrays, checked once on the way in and returned as the kind that came."""

import math
import sys
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np

from genexport.errors import InputError, first_line

Array: TypeAlias = Any  # a NumPy array or a torch tensor


def is_tensor(x: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(x, torch.Tensor)


def namespace(x: Array) -> ModuleType:
    return sys.modules["torch"] if is_tensor(x) else np


class Arrays:
    """Where one call's work is done: in torch if CUDA tensors meet a CUDA session, and otherwise in NumPy."""

    def __init__(self, example: object, session_device: str) -> None:
        self.caller_device = getattr(example, "device", None) if is_tensor(example) else None
        stays = session_device == "cuda" and str(self.caller_device).startswith("cuda")
        # The array library, NumPy or torch. Only calls that mean the same in both are made through it.
        self.xp = namespace(example) if stays else np
        self.device: object = self.caller_device if stays else "cpu"
        self.float32 = self.xp.float32 if stays else np.dtype(np.float32)

    def floats(self, x: Array, name: str) -> Array:
        """A finite float32 array."""
        if type(x) is not np.ndarray or x.dtype is not self.float32:
            x = self._converted(x, name)
        # Counting is quicker than `all`, which shows on a small call.
        if self.xp.count_nonzero(self.xp.isfinite(x)) < math.prod(x.shape):
            raise InputError(f"{name} holds NaN or infinity.")
        return x

    def _converted(self, x: Array, name: str) -> Array:
        if is_tensor(x):
            x = x.detach().float().to(self.device)
            if self.xp is not np:
                return x
        try:
            with np.errstate(over="ignore"):
                return self.move(np.asarray(x).astype(np.float32, casting="same_kind", copy=False))
        except (TypeError, ValueError) as error:
            raise InputError(f"{name} is not an array of real numbers: {first_line(error)}") from error

    def typed(self, x: Array, name: str, dtype: str) -> Array:
        if dtype == "float32":
            return self.floats(x, name)
        host = np.asarray(x.cpu() if is_tensor(x) else x)
        if host.dtype.kind not in "iub" or (host.astype(dtype) != host).any():
            raise InputError(f"{name} must be {dtype}, but it holds {host.dtype} values.")
        return self.move(host.astype(dtype))

    def move(self, x: np.ndarray) -> Array:
        return x if self.xp is np else self.xp.tensor(np.ascontiguousarray(x), device=self.device)

    def zeros(self, *shape: int) -> Array:
        if self.xp is np:
            return np.zeros(shape, np.float32)
        return self.xp.zeros(shape, dtype=self.xp.float32, device=self.device)

    def join(self, parts: list[Array], axis: int = 0) -> Array:
        return parts[0] if len(parts) == 1 else self.xp.concatenate(parts, axis=axis)

    def returned(self, y: Array) -> Array:
        return y if self.caller_device is None else sys.modules["torch"].as_tensor(y, device=self.caller_device)


HOST = Arrays(None, "cpu")  # for work that is always done in NumPy
