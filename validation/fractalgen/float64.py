"""Runs a float32 model in float64, without a second copy of its weights."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only


class InFloat64(TorchFunctionMode):
    """Widens each float32 tensor as a call takes it. So the code within must change no tensor in place."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Tensor, _widened, (args, kwargs or {}))
        return function(*args, **kwargs)


def _widened(x: Tensor) -> Tensor:
    return x.double() if x.dtype == torch.float32 else x
