"""The teacher-forced pass, in pieces that fit the cache and keep every core busy."""

from collections.abc import Callable
from typing import NamedTuple

from genexport.runtime.arrays import Array, Arrays
from genexport.runtime.driver import Driver
from genexport.runtime.wavenet.feed import Conditioner
from genexport.runtime.wavenet.geometry import MAX_CALL_SAMPLES, look_back

ROWS_PER_GPU = 64


class Piece(NamedTuple):
    """Some rows of the batch, from one sample up to another."""

    rows: range
    first: int
    end: int


def _cut(driver: Driver, batch: int, samples: int) -> tuple[list[Piece], bool]:
    """The pieces, and whether there are enough to give each core its own. If not, the cores share each one."""
    # Spare cores take a stretch of time each. A stretch repeats one receptive field, so it must be far longer.
    shortest_stretch = 2 * max(look_back(driver.config), MAX_CALL_SAMPLES)
    stretches = max(min(driver.workers // batch, samples // shortest_stretch), 1)
    one_per_core = batch * stretches >= driver.workers
    if not one_per_core:
        stretches = 1
    if driver.device == "cpu":
        rows_that_fit = MAX_CALL_SAMPLES // min(samples, MAX_CALL_SAMPLES)
        rows = max(min(rows_that_fit, batch // driver.workers), 1)
    else:
        rows = min(batch, ROWS_PER_GPU)
    pieces = [
        Piece(range(row, min(row + rows, batch)), samples * k // stretches, samples * (k + 1) // stretches)
        for row in range(0, batch, rows)
        for k in range(stretches)
    ]
    return pieces, one_per_core


def teacher_forced(driver: Driver, arrays: Arrays, x: Array, conditioner_of: Callable[[int], Conditioner]) -> Array:
    """x (batch, channels, samples) -> logits (batch, out, samples)."""
    batch, _, samples = x.shape
    pieces, one_per_core = _cut(driver, batch, samples)
    session = driver.session("forward", one_per_core)
    state_size = int(driver.signatures["forward"].input("state").shape[1])
    logits = arrays.zeros(batch, driver.config["out_channels"], samples)

    def work(piece: Piece) -> None:
        rows = slice(piece.rows.start, piece.rows.stop)
        # It starts early enough for the state to be right at its first sample. The logits before that are dropped.
        start = max(piece.first - look_back(driver.config), 0)
        state = arrays.zeros(len(piece.rows), state_size)
        conditioners = [conditioner_of(row) for row in piece.rows]
        for conditioner in conditioners:
            conditioner.position = start
        for at in range(start, piece.end, MAX_CALL_SAMPLES):
            end = min(at + MAX_CALL_SAMPLES, piece.end)
            condition = arrays.xp.stack([conditioner.take(end - at) for conditioner in conditioners], axis=1)
            inputs = {"x": arrays.xp.moveaxis(x[rows, :, at:end], 2, 0), "condition": condition, "state": state}
            outputs = session.run(inputs)
            first_kept = max(at, piece.first)
            logits[rows, :, first_kept:end] = arrays.xp.moveaxis(outputs["logits"][first_kept - at :], 0, 2)
            state = outputs["next_state"]

    if one_per_core:
        driver.spread(work, pieces)
    else:
        for piece in pieces:
            work(piece)
    return logits
