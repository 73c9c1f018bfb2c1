"""A recipe's inputs and outputs as array files."""

from collections.abc import Iterator

from genexport.errors import InputError
from genexport.options import require_declared
from genexport.runtime.files.inputs import RunRequest, destinations, read_arrays
from genexport.runtime.files.kinds import NAMED_ARRAYS, write_named_arrays
from genexport.runtime.recipe.driver import RecipeDriver


def run(model: RecipeDriver, request: RunRequest, seed: int | None = None, steps: int | None = None) -> Iterator[str]:
    drawn = {*model.noise_kinds, *model.signature.state}
    if not drawn:
        require_declared({"seed": seed, "steps": steps}, (), "a recipe without noise or state")
    plan = destinations(request, {".npz": NAMED_ARRAYS})
    advance = request.progress(len(plan))
    for path, target in plan.items():
        arrays = read_arrays(path, "named arrays")
        if "" in arrays:  # a lone array is the first input that is neither noise nor state
            ports = [port.name for port in model.signature.inputs]
            arrays = {next((name for name in ports if name not in drawn), ports[0]): arrays[""]}
        try:
            outputs = model.generate(steps or 1, arrays, seed) if drawn else model.run(arrays)
        except InputError as error:
            raise InputError(f"{path}: {error}") from error
        write_named_arrays(target, outputs)
        advance(1)
        yield f"Wrote {target} ({', '.join(outputs)})"
