"""Runs a helper thread beside a call, for as long as that pays.

The two threads wait for each other by spinning, which is only good while each has a core to itself. So each call
measures how much of its time the threads really ran. If either was kept waiting, the next calls do without a helper.
The results are the same either way.
"""

import ctypes
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from genexport.runtime.sessions.native.interface import ALIGNMENT, MAILBOX_BYTES, Mailbox
from genexport.runtime.sessions.native.library import Library

LEAST_SHARE = 0.75  # of a call's time that each thread must have had a core
SHORTEST_REST = 0.05  # seconds without a helper. It doubles each time that the cores are still busy
LONGEST_REST = 3.2


class SecondCore:
    def __init__(self, library: Library) -> None:
        self.library = library
        self.rest = SHORTEST_REST
        self.resting_until = 0.0

    @contextmanager
    def mailbox(self) -> Iterator[int]:
        """The address of a mailbox that a helper watches meanwhile, or 0 if there is to be none."""
        if time.monotonic() < self.resting_until:
            yield 0
            return

        memory = ctypes.create_string_buffer(MAILBOX_BYTES + ALIGNMENT)
        message = ctypes.c_int64.from_buffer(memory, -ctypes.addressof(memory) % ALIGNMENT)
        seconds_on_a_core = []

        def run_helper() -> None:
            self.library.help(ctypes.addressof(message))
            seconds_on_a_core.append(time.thread_time())

        helper = threading.Thread(target=run_helper, name="genexport helper")
        try:
            helper.start()
            started, own_at_start = time.monotonic(), time.thread_time()
            yield ctypes.addressof(message)
            seconds = time.monotonic() - started
            seconds_on_a_core.append(time.thread_time() - own_at_start)
        finally:
            message.value = Mailbox.CLOSED
        helper.join()
        self.note(cores_were_free=min(seconds_on_a_core) >= LEAST_SHARE * seconds)

    def note(self, cores_were_free: bool) -> None:
        if cores_were_free:
            self.rest = SHORTEST_REST
        else:
            self.resting_until = time.monotonic() + self.rest
            self.rest = min(2 * self.rest, LONGEST_REST)
