"""A recipe's inputs and outputs as array files."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from genexport.errors import InputError
from genexport.runtime.files.inputs import Progress, RunOptions, destinations, read_arrays
from genexport.runtime.files.kinds import NAMED_ARRAYS, write_named_arrays
from genexport.runtime.recipe.driver import RecipeDriver

if TYPE_CHECKING:
    from genexport.validation.checks.scoring import Sample


def run(
    model: RecipeDriver, inputs: Sequence[Path], output: Path | None, options: RunOptions, progress: Progress
) -> Iterator[str]:
    drawn = {*model.config["noise"], *model.config["state"]}
    options.allow_only(*(["seed", "steps"] if drawn else []))
    plan = destinations(inputs, output, {".npz": NAMED_ARRAYS}, options.force)
    advance = progress(len(plan))
    for path, target in plan.items():
        arrays = read_arrays(path, "named arrays")
        if "" in arrays:  # a lone array is the first input that is neither noise nor state
            ports = [port.name for port in model.signature.inputs]
            arrays = {next((name for name in ports if name not in drawn), ports[0]): arrays[""]}
        try:
            outputs = model.generate(options.steps or 1, arrays, options.seed) if drawn else model.run(arrays)
        except InputError as error:
            raise InputError(f"{path}: {error}") from error
        write_named_arrays(target, outputs)
        advance(1)
        yield f"Wrote {target} ({', '.join(outputs)})"


def read_samples(
    config: Mapping[str, Any], inputs: Sequence[Path], targets: Sequence[Path], options: RunOptions
) -> list["Sample"]:
    from genexport.validation.checks.scoring import Sample

    options.allow_only()
    samples = [Sample(path.name, read_arrays(path, "named arrays")) for path in inputs]
    if targets or any("" in sample.inputs for sample in samples):
        raise InputError("For a recipe, --inputs takes .npz files that name every input, and there are no --targets.")
    return samples
