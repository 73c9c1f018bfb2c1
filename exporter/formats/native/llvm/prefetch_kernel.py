"""Asks the processor to bring memory into its cache, without waiting for it."""

from dataclasses import dataclass

from genexport.exporter.formats.native.llvm.code import INT, VOID, Code, Value
from genexport.exporter.formats.native.program import CACHE_LINE


def prefetch(code: Code, address: Value, for_writing: bool = False) -> None:
    """It cannot fault, so any address will do."""
    to_the_nearest_cache, of_data = INT(3), INT(1)
    code.intrinsic(
        "llvm.prefetch.p0", VOID, code.pointer(address), INT(int(for_writing)), to_the_nearest_cache, of_data
    )


@dataclass(frozen=True)
class PrefetchKernel:
    """Its arguments are an address and a number of cache lines."""

    for_writing: bool

    argument_count = 2

    def write(self, code: Code, instruction_set: str) -> None:
        address, lines = code.arguments
        with code.counting(lines) as line:
            prefetch(code, code.plus(address, line, CACHE_LINE), self.for_writing)
