"""A loaded recipe or timm model. It needs none of the recipe's code."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from genexport.errors import InputError
from genexport.runtime.arrays import Array, Arrays
from genexport.runtime.bundle.signature import BATCH, Signature, require_signatures
from genexport.runtime.bundle.value_checks import of_type, one_of
from genexport.runtime.driver import Driver
from genexport.runtime.noise import generator, open_unit

NOISE_KINDS = ("uniform", "normal")

Named = dict[str, Array]


class RecipeDriver(Driver):
    main_graph = "forward"

    @staticmethod
    def check_manifest(config: Mapping[str, Any], found: Mapping[str, Signature]) -> None:
        forward = found["forward"]
        stateless = Signature(forward.inputs, forward.outputs, forward.ranges, max_rows=forward.max_rows)
        require_signatures(found, {"forward": stateless})
        inputs, outputs = ([port.name for port in side] for side in (forward.inputs, forward.outputs))
        for name, kind in of_type(config["noise"], "noise", dict).items():
            one_of(name, "a noise input", inputs)
            one_of(kind, f"the noise of {name}", NOISE_KINDS)
        for name, source in of_type(config["state"], "state", dict).items():
            one_of(name, "a state input", inputs)
            one_of(source, f"the source of {name}", outputs)

    @property
    def signature(self) -> Signature:
        return self.signatures["forward"]

    def is_large(self, graph: str) -> bool:
        return True  # nothing is known of its work per row, so the engine gets every core

    def forward(self, *inputs: Array, **named: Array) -> Any:
        """As the module's own: one array, or a tuple if it has several outputs."""
        names = [port.name for port in self.signature.inputs]
        if len(inputs) > len(names):
            raise InputError(f"This model takes {len(names)} inputs ({', '.join(names)}), not {len(inputs)}.")
        outputs = tuple(self.run(dict(zip(names, inputs, strict=False)) | named).values())
        return outputs[0] if len(outputs) == 1 else outputs

    __call__ = forward

    def run(self, inputs: Mapping[str, Array]) -> Named:
        """Named inputs to named outputs."""
        if missing := [port.name for port in self.signature.inputs if port.name not in inputs]:
            raise InputError(f"The input {missing[0]} is missing.")
        arrays = self.arrays(next(iter(inputs.values())))
        return {name: arrays.returned(y) for name, y in self._step(self.checked(inputs, arrays)[0]).items()}

    def generate(
        self,
        steps: int,
        inputs: Mapping[str, Array] | None = None,
        seed: int | None = None,
        noise: Mapping[str, Array] | None = None,
        batch: int = 1,
    ) -> Named:
        """Each output over `steps` steps, on a new first axis. `noise` has that axis too.

        `inputs` stay the same at each step, but for state, which they start. `batch` counts if none of them says it.
        """
        arrays = self.arrays(next(iter((inputs or noise or {"": None}).values())))
        history = [outputs for _, outputs in self.steps(steps, inputs or {}, seed, noise, batch, arrays)]
        return {name: arrays.returned(arrays.xp.stack([step[name] for step in history])) for name in history[0]}

    def steps(
        self,
        steps: int,
        inputs: Mapping[str, Array],
        seed: int | None,
        noise: Mapping[str, Array] | None,
        batch: int,
        arrays: Arrays,
    ) -> Iterator[tuple[Named, Named]]:
        """What went into each step, and what came out."""
        kinds, state, random = self.config.get("noise", {}), self.config.get("state", {}), generator(seed, noise)
        if steps < 1 or (
            noise is not None and (noise.keys() != kinds.keys() or {len(x) for x in noise.values()} - {steps})
        ):
            raise InputError(f"Generation takes 1 step or more, and noise for each of them in: {', '.join(kinds)}.")
        fed, sizes = self.checked({**inputs, **{name: x[0] for name, x in (noise or {}).items()}}, arrays)
        sizes = {BATCH: batch} | sizes
        for port in self.signature.inputs:
            unknown = [axis for axis in port.shape if isinstance(axis, str) and axis not in sizes]
            if port.name not in fed and (unknown or port.name not in (*kinds, *state)):
                raise InputError(f"The input {port.name} is missing.")
            fed.setdefault(port.name, arrays.move(np.zeros(port.sized(sizes), port.dtype)))
        for step in range(steps):
            for name, kind in kinds.items():
                shape = tuple(fed[name].shape)
                if noise is not None:
                    fed[name] = arrays.floats(noise[name][step], name)
                else:
                    drawn = (
                        open_unit(random.random(shape)) if kind == "uniform" else random.standard_normal(shape, "f4")
                    )
                    fed[name] = arrays.move(drawn)
            outputs = self._step(fed)
            yield fed, outputs
            fed = fed | {name: outputs[source] for name, source in state.items()}

    def checked(self, inputs: Mapping[str, Array], arrays: Arrays) -> tuple[Named, dict[str, int]]:
        """The inputs in their ports' types, and the sizes that they give the axes."""
        ports, checked, sizes = {port.name: port for port in self.signature.inputs}, {}, dict[str, int]()
        for name, x in inputs.items():
            if name not in ports:
                raise InputError(f"There is no input {name!r}; this model takes: {', '.join(ports)}.")
            port = ports[name]
            checked[name] = x = arrays.typed(x, name, port.dtype)
            fits = x.ndim == len(port.shape) and all(
                size == (sizes.setdefault(axis, size) if isinstance(axis, str) else axis) and size
                for axis, size in zip(port.shape, x.shape, strict=True)
            )
            if not fits:
                raise InputError(f"{name} has shape {tuple(x.shape)}; expected ({', '.join(map(str, port.shape))}).")
        for axis, size in sizes.items():
            least, _, most = self.signature.ranges[axis]
            most = (self.signature.max_rows or max(size, most)) if axis == BATCH else most
            if not least <= size <= most:
                raise InputError(f"The recipe takes {axis} from {least} to {most}, not {size}.")
        return checked, sizes

    def _step(self, inputs: Named) -> Named:
        return self.session("forward").run(inputs)
