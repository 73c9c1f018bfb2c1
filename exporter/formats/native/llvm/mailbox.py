"""How two cores share work without the operating system.

The main core posts the address of a job, does its own part, and collects the job. Whichever core swaps that address
out of the mailbox runs the job. So the main core never waits for a helper that has not started, or has lost its core.
The mailbox's second word is the workspace, which is a job's only argument.
"""

from genexport.exporter.formats.native.llvm.code import BIT, INT, LONG, VOID, Code, Value, long
from genexport.exporter.formats.native.llvm.layout import WORD
from genexport.runtime.sessions.native.interface import Mailbox


def open_mailbox(code: Code, mailbox: Value, workspace: Value) -> None:
    with code.if_then(code.holds(mailbox, "!=", 0)):
        code.write(code.plus(mailbox, WORD), workspace)


def post(code: Code, mailbox: Value, message: Value | Mailbox) -> None:
    with code.if_then(code.holds(mailbox, "!=", 0)):
        _put(code, mailbox, message)


def collect(code: Code, mailbox: Value, job: Value, workspace: Value) -> None:
    """Returns once the job is done, by either core."""
    is_ours = code.variable(BIT(1))
    with code.if_then(code.holds(mailbox, "!=", 0)):
        is_ours.set(BIT(0))
        with code.if_then(code.holds(_peek(code, mailbox), "==", job)):
            is_ours.set(_swap(code, mailbox, job, Mailbox.EMPTY))
        with code.while_(lambda: code.holds(_peek(code, mailbox), "==", Mailbox.TAKEN)):
            _pause(code)
    with code.if_then(is_ours.get()):
        code.call_address(job, workspace)


def write_helper(code: Code) -> None:
    """The function that a second thread runs until the mailbox is closed."""
    mailbox = code.ptrtoint(code.arguments[0], LONG)
    message = code.variable(Mailbox.EMPTY)
    with code.while_(lambda: code.holds(message.get(), "!=", Mailbox.CLOSED)):
        message.set(_peek(code, mailbox))
        with code.if_else(code.holds(message.get(), ">", Mailbox.CLOSED)) as (is_a_job, is_none):
            with is_a_job, code.if_then(_swap(code, mailbox, message.get(), Mailbox.TAKEN)):
                code.call_address(message.get(), code.read(code.plus(mailbox, WORD)))
                _put(code, mailbox, Mailbox.EMPTY)
            with is_none:
                _pause(code)
    code.ret_void()


def _put(code: Code, mailbox: Value, message: Value | Mailbox) -> None:
    code.store_atomic(long(message), code.inttoptr(mailbox, LONG.as_pointer()), "release", WORD)


def _peek(code: Code, mailbox: Value) -> Value:
    return code.load_atomic(code.pointer(mailbox), "acquire", WORD, typ=LONG)


def _swap(code: Code, mailbox: Value, expected: Value, message: Mailbox) -> Value:
    """Whether it still held `expected`."""
    return code.extract_value(code.cmpxchg(code.pointer(mailbox), expected, long(message), "acq_rel", "acquire"), 1)


def _pause(code: Code) -> None:
    """Tells the processor that this is a waiting loop."""
    if code.module.triple.startswith("x86_64"):
        code.intrinsic("llvm.x86.sse2.pause", VOID)
    else:
        code.intrinsic("llvm.aarch64.hint", VOID, INT(1))
