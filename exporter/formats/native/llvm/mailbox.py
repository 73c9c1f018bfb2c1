"""How two cores share work without the operating system.

The main core posts the address of a job, does its own part, and collects the job. Whichever core swaps that address
out of the mailbox runs the job. So the main core never waits for a helper that has not started, or has lost its core.
A mailbox has one slot for ordinary jobs and one for urgent ones, each in a cache line of its own.
"""

from dataclasses import dataclass

from genexport.exporter.formats.native.llvm.code import BIT, INT, LONG, VOID, Code, Value, long
from genexport.exporter.formats.native.llvm.layout import WORD
from genexport.exporter.formats.native.program import CACHE_LINE
from genexport.runtime.sessions.native.interface import Mailbox


@dataclass(frozen=True)
class Slot:
    """Its first word is the message. Its second is the workspace, which is a job's only argument."""

    code: Code
    mailbox: Value  # 0 if the call has no helper
    is_urgent: bool = False

    def open(self, workspace: Value) -> None:
        with self.code.if_then(self._exists()):
            self.code.write(self.code.plus(self._address(), WORD), workspace)

    def post(self, job: Value) -> None:
        with self.code.if_then(self._exists()):
            self._put(job)

    def collect(self, job: Value, workspace: Value) -> None:
        """Returns once the job is done, by either core."""
        code = self.code
        is_ours = code.variable(BIT(1))
        with code.if_then(self._exists()):
            is_ours.set(BIT(0))
            with code.if_then(code.holds(self.peek(), "==", job)):
                is_ours.set(self._swap(job, Mailbox.EMPTY))
            with code.while_(lambda: code.holds(self.peek(), "==", Mailbox.TAKEN)):
                _pause(code)
        with code.if_then(is_ours.get()):
            code.call_address(job, workspace)

    def serve(self) -> None:
        """Runs the job that is waiting, if there is one."""
        code = self.code
        with code.if_then(self._exists()):
            job = self.peek()
            with code.if_then(code.holds(job, ">", Mailbox.CLOSED)), code.if_then(self._swap(job, Mailbox.TAKEN)):
                code.call_address(job, code.read(code.plus(self._address(), WORD)))
                self._put(Mailbox.EMPTY)

    def peek(self) -> Value:
        return self.code.load_atomic(self.code.pointer(self._address()), "acquire", WORD, typ=LONG)

    def _exists(self) -> Value:
        return self.code.holds(self.mailbox, "!=", 0)

    def _address(self) -> Value:
        return self.code.plus(self.mailbox, CACHE_LINE if self.is_urgent else 0)

    def _put(self, message: Value | Mailbox) -> None:
        self.code.store_atomic(long(message), self.code.inttoptr(self._address(), LONG.as_pointer()), "release", WORD)

    def _swap(self, expected: Value, message: Mailbox) -> Value:
        """Whether it still held `expected`."""
        outcome = self.code.cmpxchg(self.code.pointer(self._address()), expected, long(message), "acq_rel", "acquire")
        return self.code.extract_value(outcome, 1)


def write_helper(code: Code) -> None:
    """The function that a second thread runs until the caller closes the mailbox. It serves any graph."""
    mailbox = code.ptrtoint(code.arguments[0], LONG)
    ordinary = Slot(code, mailbox)
    with code.while_(lambda: code.holds(ordinary.peek(), "!=", Mailbox.CLOSED)):
        Slot(code, mailbox, is_urgent=True).serve()
        ordinary.serve()
        _pause(code)
    code.ret_void()


def _pause(code: Code) -> None:
    """Tells the processor that this is a waiting loop."""
    if code.module.triple.startswith("x86_64"):
        code.intrinsic("llvm.x86.sse2.pause", VOID)
    else:
        code.intrinsic("llvm.aarch64.hint", VOID, INT(1))
