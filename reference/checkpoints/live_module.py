"""A module that the user passed in: a copy to run, and what its state dict leaves out."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from genexport.errors import InputError, first_line
from genexport.reference.checkpoints.weight_sets import WRAPPERS


def _wrapped_by(module: nn.Module) -> nn.Module | None:
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        inner: nn.Module = module.module
        return inner
    return dict(module.named_children()).get("_orig_mod")  # torch.compile's


def without_wrappers(module: nn.Module) -> nn.Module:
    """The module inside the children that state dicts are read without, such as DataParallel's."""
    children = dict(module.named_children())
    for name in WRAPPERS:
        if name in children:
            return without_wrappers(children[name])
    return module


def on_cpu_in_float32(tensor: Tensor) -> Tensor:
    """A copy that shares nothing."""
    dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
    return tensor.detach().to("cpu", dtype, copy=True).contiguous()


def plain_copy(module: nn.Module) -> nn.Module:
    """In eval mode, in float32, on the CPU, and without the wrappers of DataParallel and torch.compile."""
    # `deepcopy` takes from here what it would otherwise copy. That spares GPU memory, and it could not copy the
    # computed weight that nn.utils.weight_norm keeps.
    copies: dict[int, Any] = {}
    for part in module.modules():
        for value in (*part.parameters(recurse=False), *part.buffers(recurse=False), *vars(part).values()):
            if isinstance(value, Tensor):
                plain = on_cpu_in_float32(value)
                copies[id(value)] = nn.Parameter(plain, False) if isinstance(value, nn.Parameter) else plain
    try:
        for part in reversed(list(module.modules())):
            inner = _wrapped_by(part)
            if inner is not None:
                copies[id(part)] = copy.deepcopy(inner, copies)
        return copy.deepcopy(module, copies).eval()
    except Exception as error:  # a module can hold anything
        raise InputError(
            f"The given {type(module).__name__} cannot be copied, so nothing can be compared with it: "
            f"{first_line(error)}\nSave its state dict, and export that file."
        ) from error


def non_persistent_buffers(module: nn.Module) -> dict[str, Tensor]:
    saved = module.state_dict().keys()
    return {name: x for name, x in module.named_buffers(remove_duplicate=False) if name not in saved}


class StayingOnTheCpu(TorchFunctionMode):
    """Makes `.cuda()` do nothing. Some modules call it on tensors of their own, wherever the weights are."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if function is Tensor.cuda else function(*args, **(kwargs or {}))
