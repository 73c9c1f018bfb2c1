"""A loaded recipe. It needs none of the recipe's code."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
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
        one_step = replace(forward, stride=1, host_loop=False, opaque_state=False)
        require_signatures(found, {"forward": one_step})
        for name, kind in of_type(config["noise"], "noise", dict).items():
            one_of(name, "a noise input", [port.name for port in forward.inputs])
            one_of(kind, f"the noise of {name}", NOISE_KINDS)

    @property
    def signature(self) -> Signature:
        return self.signatures["forward"]

    @property
    def noise_kinds(self) -> dict[str, str]:
        """By the name of each input that is drawn afresh at every step."""
        return dict(self.config.get("noise", {}))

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
        given = [*(inputs or {}).values(), *(noise or {}).values()]
        arrays = self.arrays(given[0] if given else None)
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
        random = generator(seed, noise)
        kinds = self.noise_kinds
        noise_fits = noise is None or (noise.keys() == kinds.keys() and all(len(x) == steps for x in noise.values()))
        if steps < 1 or not noise_fits:
            raise InputError(f"Generation takes 1 step or more, and noise for each of them in: {', '.join(kinds)}.")
        first_noise = {name: x[0] for name, x in (noise or {}).items()}
        fed = self._first_inputs({**inputs, **first_noise}, batch, arrays)
        for step in range(steps):
            for name, kind in kinds.items():
                shape = tuple(fed[name].shape)
                if noise is not None:
                    fed[name] = arrays.floats(noise[name][step], name)
                elif kind == "uniform":
                    fed[name] = arrays.move(open_unit(random.random(shape)))
                else:
                    fed[name] = arrays.move(random.standard_normal(shape, np.float32))
            outputs = self._step(fed)
            yield fed, outputs
            fed = fed | {name: outputs[source] for name, source in self.signature.state.items()}

    def _first_inputs(self, given: Mapping[str, Array], batch: int, arrays: Arrays) -> Named:
        """With zeros for the noise and the state that were not given."""
        fed, sizes = self.checked(given, arrays)
        sizes.setdefault(BATCH, batch)
        for port in self.signature.inputs:
            if port.name in fed:
                continue
            may_be_left_out = port.name in self.noise_kinds or port.name in self.signature.state
            shape_is_known = all(axis in sizes for axis in port.shape if isinstance(axis, str))
            if not may_be_left_out or not shape_is_known:
                raise InputError(f"The input {port.name} is missing.")
            fed[port.name] = arrays.move(np.zeros(port.sized(sizes), port.dtype))
        return fed

    def checked(self, inputs: Mapping[str, Array], arrays: Arrays) -> tuple[Named, dict[str, int]]:
        """The inputs in their ports' types, and the sizes that they give the axes."""
        ports = {port.name: port for port in self.signature.inputs}
        checked: Named = {}
        sizes: dict[str, int] = {}
        for name, x in inputs.items():
            if name not in ports:
                raise InputError(f"There is no input {name!r}; this model takes: {', '.join(ports)}.")
            port = ports[name]
            checked[name] = arrays.typed(x, name, port.dtype)
            shape = tuple(checked[name].shape)
            for axis, size in zip(port.shape, shape, strict=False):
                if isinstance(axis, str):
                    sizes.setdefault(axis, size)
            if len(shape) != len(port.shape) or shape != port.sized(sizes) or 0 in shape:
                raise InputError(f"{name} has shape {shape}; expected ({', '.join(map(str, port.shape))}).")
        for axis, size in sizes.items():
            least, _, most = self.signature.ranges[axis]
            if axis == BATCH:  # rows are independent, so there may be any number unless the module branches on it
                most = self.signature.max_rows or max(size, most)
            if not least <= size <= most:
                raise InputError(f"The recipe takes {axis} from {least} to {most}, not {size}.")
        return checked, sizes

    def _step(self, inputs: Named) -> Named:
        return self.session("forward").run(inputs)
