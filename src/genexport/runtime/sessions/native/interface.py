"""What the compiled code and its callers agree on. docs/native.md describes it for other languages."""

import json
import platform
from dataclasses import asdict, dataclass
from enum import IntEnum
from typing import NamedTuple

from genexport.runtime.bundle.signature import Signature


class InstructionSet(NamedTuple):
    name: str
    features: tuple[str, ...]  # as LLVM names them


AVX2 = InstructionSet("avx2", ("avx2", "fma", "f16c"))
AVX512 = InstructionSet("avx512", (*AVX2.features, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni"))
NEON = InstructionSet("neon", ())  # every AArch64 processor has it
# By processor family, the fastest first.
INSTRUCTION_SETS = {"x86_64": (AVX512, AVX2), "aarch64": (NEON,)}


class Status(IntEnum):
    """What a compiled graph returns."""

    DONE = 0
    BAD_SIZE = 1
    STOPPED = 2


class Mailbox(IntEnum):
    """The first word of the memory that two cores share. Any other value is the address of a job to take."""

    EMPTY = 0
    TAKEN = 1
    CLOSED = 2


MAILBOX_BYTES = 128
ALIGNMENT = 64  # of the weights, the workspace and the mailbox


@dataclass(frozen=True)
class Description:
    """What an object file says of itself, as JSON. A session trusts this, since a manifest may have been edited."""

    signature: str  # as `signature_text` gives it
    weights_sha256: str
    weight_bytes: int
    workspace_bytes: int
    fixed_axes: dict[str, int]  # the sizes of the axes that only outputs have
    multiplications: int  # for one row, and for one sample if it takes samples
    has_jobs: bool  # whether one row has work for a second core


def this_processor() -> str:
    machine = platform.machine().lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)


def symbol(graph: str, part: str) -> str:
    """`part` is the name of an instruction set, "help" or "description"."""
    return f"genexport_{graph}_{part}"


def size_arguments(signature: Signature) -> list[str]:
    """The axes whose sizes a call passes, in order. They come after four pointers, and before the ports."""
    return sorted(signature.ranges)


def signature_text(signature: Signature) -> str:
    return json.dumps(asdict(signature), sort_keys=True)
