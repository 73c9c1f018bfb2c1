"""Finds the sets of weights in a checkpoint, such as a model and its moving average, and chooses one."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from genexport.errors import InputError
from genexport.options import flag_of
from genexport.text import listed

CONTAINERS = ("state_dict", "model", "generator_state_dict")
WRAPPERS = ("module", "_orig_mod")
MAX_NESTING = 6
TOP = ""  # the key of a bare state dict

Weights = dict[str, Tensor]


class Choice(NamedTuple):
    """One of several things in a checkpoint was taken."""

    taken: str
    others: list[str]
    option: str  # the name of the one that chooses
    by_default: bool

    def announcement(self, in_python: bool = False) -> str:
        option = f"the argument `{self.option}`" if in_python else flag_of(self.option)
        taken = self.taken or "those at the top level"
        return f"Weights: {taken}. The checkpoint also holds {', '.join(self.others)}; {option} chooses."


def unwrapped(state: Mapping[Any, Any]) -> Weights:
    """The tensors, without the names that DataParallel and torch.compile add."""
    tensors = {str(key): value for key, value in state.items() if isinstance(value, Tensor)}
    plain = {".".join(part for part in key.split(".") if part not in WRAPPERS): value for key, value in tensors.items()}
    return plain if len(plain) == len(tensors) else tensors


def find_sets(content: Mapping[Any, Any]) -> dict[str, Weights]:
    """By the keys that lead to each, joined with dots."""
    sets = {}
    seen = set[int]()

    def visit(key: str, part: Any, depth: int) -> None:
        if not isinstance(part, Mapping | list | tuple) or id(part) in seen or depth > MAX_NESTING:
            return
        items = part if isinstance(part, Mapping) else dict(enumerate(part))
        if "param_groups" in items:  # an optimiser's state
            return
        tensors = unwrapped(items)
        # Random states are integers, and losses and scores are single numbers.
        if any(x.is_floating_point() and (x.dim() or key in CONTAINERS) for x in tensors.values()):
            sets[key] = tensors
        else:
            seen.add(id(part))  # a pickle can refer to one part any number of times
        for name, inner in items.items():
            visit(f"{key}.{name}" if key else str(name), inner, depth + 1)

    visit(TOP, content, 0)
    return sets


def _usual_key(content: Mapping[Any, Any], containers: Sequence[str]) -> str:
    path: list[str] = []
    while len(path) < MAX_NESTING:
        present = [key for key in containers if isinstance(content.get(key), Mapping) and content[key]]
        if not present:
            break
        path.append(present[0])
        content = content[present[0]]
    return ".".join(path)


def _under(prefix: str, weights: Weights) -> Weights:
    return {name.removeprefix(f"{prefix}."): x for name, x in weights.items() if name.startswith(f"{prefix}.")}


def choose(
    content: Mapping[Any, Any], key: str | None, name: str, containers: Sequence[str] = CONTAINERS
) -> tuple[Weights, Choice | None]:
    """The set under `key`, or else under the first of the containers; and the choice, if there was one to make."""
    sets = find_sets(content)
    usual = _usual_key(content, containers)
    if not sets:
        keys = ", ".join(map(str, list(content)[:8])) or "none"
        raise InputError(f"{name} holds no weights. Its keys: {keys}.")
    options = ", ".join(f"--key {each}" for each in sets if each != TOP)
    if key is None and usual not in sets and len(sets) > 1:
        raise InputError(f"{name} holds several sets of weights.\nChoose one: {options}")
    if key is not None:
        taken = key
    elif usual in sets:
        taken = usual
    else:
        (taken,) = sets
    # A key may go on into the tensors' names, as in state_dict.generator, or just generator.
    candidates = [sets.get(taken), _under(taken, sets.get(usual, {}))]
    candidates += [_under(taken.removeprefix(f"{each}."), sets[each]) for each in sets if taken.startswith(f"{each}.")]
    weights = next(filter(None, candidates), None)
    if weights is None:
        starts = dict.fromkeys(tensor.partition(".")[0] for tensor in sets.get(usual, {}))
        advice = f"Choose one: {options}" if options else f"Its tensors' names start with {listed(starts)}."
        raise InputError(f"{name} holds no weights under {key!r}.\n{advice}")
    others = [each for each in sets if each not in (taken, TOP)]
    choice = Choice(taken, others, "key", by_default=key is None) if others else None
    return weights, choice
