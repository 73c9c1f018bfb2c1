"""The teacher-forced pass, in pieces that fit the cache."""

from collections.abc import Callable
from typing import NamedTuple

from genexport.runtime.arrays import Array, Arrays
from genexport.runtime.driver import Driver
from genexport.runtime.wavenet.feed import Conditioner
from genexport.runtime.wavenet.geometry import MAX_CALL_SAMPLES, look_back


class Piece(NamedTuple):
    rows: range
    first: int
    last: int


def teacher_forced(driver: Driver, arrays: Arrays, x: Array, conditioner_of: Callable[[int], Conditioner]) -> Array:
    """x (batch, channels, samples) -> logits (batch, out, samples)."""
    config, (batch, _, samples) = driver.config, x.shape
    overlap = look_back(config)
    # Spare cores take a stretch of time each, and repeat one receptive field to get its state.
    stretches = max(min(driver.workers // batch, samples // (2 * max(overlap, MAX_CALL_SAMPLES))), 1)
    one_core = batch * stretches >= driver.workers
    call = min(samples, MAX_CALL_SAMPLES)
    rows = max(min(MAX_CALL_SAMPLES // call, batch // driver.workers), 1) if driver.device == "cpu" else min(batch, 64)
    session, state_size = driver.session("forward", one_core), driver.signatures["forward"].input("state").shape[1]
    logits = arrays.zeros(batch, config["out_channels"], samples)

    def work(piece: Piece) -> None:
        chosen, start = slice(piece.rows.start, piece.rows.stop), max(piece.first - overlap, 0)
        conditioners, state = [conditioner_of(i) for i in piece.rows], arrays.zeros(len(piece.rows), int(state_size))
        for conditioner in conditioners:
            conditioner.position = start
        for at in range(start, piece.last, call):
            end, kept = min(at + call, piece.last), max(at, piece.first)
            condition = arrays.xp.stack([conditioner.take(end - at) for conditioner in conditioners], axis=1)
            inputs = {"x": arrays.xp.moveaxis(x[chosen, :, at:end], 2, 0), "condition": condition, "state": state}
            outputs = session.run(inputs)
            logits[chosen, :, kept:end] = arrays.xp.moveaxis(outputs["logits"][kept - at :], 0, 2)
            state = outputs["next_state"]

    if not one_core:
        stretches = 1
    pieces = [
        Piece(range(i, min(i + rows, batch)), samples * k // stretches, samples * (k + 1) // stretches)
        for i in range(0, batch, rows)
        for k in range(stretches)
    ]
    if one_core:
        driver.spread(work, pieces)
    else:
        for piece in pieces:
            work(piece)
    return logits
