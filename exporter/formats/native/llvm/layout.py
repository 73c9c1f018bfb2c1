"""Where everything lies: the weights in their file, the kernels in their table, and the words of the workspace."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from enum import Enum, auto

from genexport.exporter.formats.native.llvm.matmul_kernel import MatMulKernel
from genexport.exporter.formats.native.llvm.prefetch_kernel import PrefetchKernel
from genexport.exporter.formats.native.llvm.row_kernel import RowKernel
from genexport.exporter.formats.native.program import CACHE_LINE, Constant, rounded_up

WORD = 8
Kernel = RowKernel | MatMulKernel | PrefetchKernel


class Setting(Enum):
    """What a call puts in the workspace, so that a function needs no other argument."""

    WEIGHTS = auto()
    KERNELS = auto()  # the table of one instruction set
    MAILBOX = auto()
    STOP = auto()  # the address of a flag that ends the call early
    BUFFERS = auto()  # the part of the workspace that follows the words
    FIRST_ROW = auto()  # of the rows that a program is working on
    ROW_COUNT = auto()


@dataclass
class Layout:
    """Each thing gets the next place when it is first asked for. So weights lie in the order of their use."""

    constants: dict[Constant, int] = field(default_factory=dict)
    weight_bytes: int = 0
    kernels: dict[Kernel, int] = field(default_factory=dict)
    words: dict[Hashable, int] = field(default_factory=dict)
    word_bytes: int = 0

    def of_constant(self, constant: Constant) -> int:
        if constant not in self.constants:
            self.constants[constant] = self.weight_bytes
            self.weight_bytes += rounded_up(constant.values.nbytes, CACHE_LINE)
        return self.constants[constant]

    def of_kernel(self, kernel: Kernel) -> int:
        return self.kernels.setdefault(kernel, len(self.kernels) * WORD)

    def of_word(self, key: Hashable) -> int:
        if key not in self.words:
            self.words[key] = self.word_bytes
            self.word_bytes += WORD
        return self.words[key]

    def start_cache_line(self) -> int:
        """For words that one core changes often, and that the other core should not have to fetch again."""
        self.word_bytes = rounded_up(self.word_bytes, CACHE_LINE)
        return self.word_bytes
