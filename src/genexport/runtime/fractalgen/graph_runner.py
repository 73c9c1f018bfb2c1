"""Calls a FractalGen's graphs, and decides how each call uses the cores."""

from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import numpy as np

from genexport.runtime.bundle.signature import BATCH
from genexport.runtime.driver import CACHE_BYTES, Driver
from genexport.runtime.fractalgen.levels import levels_of, transformer_weights
from genexport.runtime.fractalgen.signatures import EMBED, SAMPLE, finish_graph, guide_graph, level_graph
from genexport.runtime.pixelloss.pixels import GUIDE_DEPTH, GUIDE_WIDTH
from genexport.runtime.sessions.session import Named, Session

WORTH_SHARING = 2**25  # multiplications, which take about a millisecond
TOKENS_TO_REPAY_A_READ = 16  # with fewer, a core spends its time on reading the weights


class Load(NamedTuple):
    weights: int
    tokens: int  # that one row sends through those weights


class GraphRunner:
    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        config = driver.config
        head_weights = transformer_weights(config["embed_dim_list"][-1], config["num_blocks_list"][-1])
        head_tokens = 2 * 3  # branches times colours
        self.loads = {EMBED: Load(0, 1), SAMPLE: Load(head_weights, head_tokens)}
        for level in levels_of(config):
            weights = transformer_weights(level.width, level.blocks)
            self.loads[level_graph(level.depth)] = Load(weights, level.step_tokens)
            self.loads[finish_graph(level.depth)] = Load(transformer_weights(level.width, 1), 1)
            self.loads[guide_graph(level.depth)] = Load(transformer_weights(GUIDE_WIDTH, GUIDE_DEPTH), head_tokens)

    def most_rows(self, graph: str) -> int:
        return self.driver.signatures[graph].ranges[BATCH].most

    def is_large(self, graph: str) -> bool:
        return 4 * self.loads[graph].weights > CACHE_BYTES

    def run(self, graph: str, inputs: Named) -> dict[str, np.ndarray]:
        signature = self.driver.signatures[graph]
        rows = len(inputs[signature.inputs[-1].name])
        count = self._piece_count(graph, rows)
        session = self._session(graph, count)
        if count == 1:
            return session.run(inputs)

        def work(i: int) -> dict[str, np.ndarray]:
            return session.run(signature.rows(inputs, rows * i // count, rows * (i + 1) // count))

        pieces = list(self.driver.spread(work, range(count)))
        return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}

    def many_calls(self, graph: str, rows: int, pixels: int) -> AbstractContextManager[object]:
        """Around calls of the graph that take turns with the head's, unless those need the other cores themselves."""
        if self._piece_count(graph, rows) == self._piece_count(SAMPLE, pixels) == 1:
            return self._session(graph, 1).many_calls()
        return nullcontext()

    def _piece_count(self, graph: str, rows: int) -> int:
        """Into how many pieces the rows are cut, to run side by side."""
        weights, tokens = self.loads[graph]
        most = min(self.driver.workers, rows)
        if not self.is_large(graph):
            return most if rows * tokens * weights >= WORTH_SHARING else 1
        # An engine that uses every core in one call is left to do so. A second session would hold the weights again.
        if self.driver.session_types[graph].threads_per_call is None:
            return 1
        return max(1, min(most, rows * tokens // TOKENS_TO_REPAY_A_READ))

    def _session(self, graph: str, pieces: int) -> Session:
        has_spare_cores = 2 * pieces <= self.driver.workers
        return self.driver.session(graph, one_core=not (self.is_large(graph) and has_spare_cores))
