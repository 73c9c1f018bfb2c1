"""Lets Ctrl-C end work that runs outside Python, where no signal handler can reach it."""

import ctypes
from collections.abc import Callable, Iterable
from concurrent.futures import Executor
from contextvars import ContextVar
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

# In a worker thread: a byte that becomes 1 once nobody waits for its result. A session may watch it.
STOP_FLAG: ContextVar[ctypes.c_byte | None] = ContextVar("stop flag", default=None)


def map_interruptibly(pool: Executor, work: Callable[[Item], Result], pieces: Iterable[Item]) -> list[Result]:
    """This thread only waits, so it answers Ctrl-C at once. It then tells the workers to stop."""
    flag = ctypes.c_byte(0)

    def watched(piece: Item) -> Result:
        STOP_FLAG.set(flag)
        return work(piece)

    try:
        return list(pool.map(watched, pieces))
    except BaseException:
        flag.value = 1
        raise
