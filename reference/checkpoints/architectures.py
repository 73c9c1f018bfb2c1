"""Tells from the names of a checkpoint's tensors which model it holds."""

from genexport.errors import InputError
from genexport.reference.checkpoints.reading import Checkpoint
from genexport.registry import MODELS, Model
from genexport.text import listed


def _holds(checkpoint: Checkpoint, landmark: str) -> bool:
    return any(landmark in name for name in checkpoint.tensors)


def recognised_model(checkpoint: Checkpoint) -> str | None:
    """The name of its row. An architecture that is known not to be supported is refused."""
    for name, model in MODELS.items():
        if model.landmark and _holds(checkpoint, model.landmark):
            return name
    for model in MODELS.values():
        for landmark, title in model.lookalikes.items():
            if _holds(checkpoint, landmark):
                raise InputError(f"{checkpoint.name} holds {title}, another architecture, which is not supported.")
    return None


def prefixes(checkpoint: Checkpoint, model: Model) -> list[str]:
    """What stands before the model's own names, for each such model in the checkpoint. There must be one."""
    landmark = str(model.landmark)
    found = {name[: name.index(landmark)] for name in checkpoint.tensors if f".{landmark}" in f".{name}"}
    if found:
        return sorted(found)
    refusal = f"{checkpoint.name} is not a {model.title} checkpoint"
    if other := recognised_model(checkpoint):
        raise InputError(f"{refusal}: it holds {other}.\nGive {other} as the model.")
    raise InputError(f"{refusal}: it holds the tensors {listed(checkpoint.tensors)}.")
