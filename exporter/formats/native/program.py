"""A graph as a list of steps over memory, with every shape known. Sizes, offsets and strides are all in bytes."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

CACHE_LINE = 64


def rounded_up(size: int, multiple: int) -> int:
    return size + -size % multiple


@dataclass(eq=False)
class Buffer:
    """A part of the workspace, which is the memory that one call works in."""

    size: int


@dataclass(eq=False)
class Constant:
    """A part of the weights file."""

    values: Tensor  # contiguous


@dataclass(eq=False)
class Pointer:
    """An address that a loop moves by `step` after each turn. Without a step, it is another name for its start."""

    start: "View"
    step: int = 0
    # For a sliding window, its size. It is copied back to the start whenever it has moved clear of it.
    window: int = 0
    alternates: bool = False  # every second turn, it steps back


Memory = Buffer | Constant | Pointer


@dataclass(frozen=True)
class View:
    """A tensor. An axis of size 1 has the stride 0, so that equal views compare equal."""

    memory: Memory
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @property
    def owner(self) -> Buffer | Constant:
        """The memory that it lies in, wherever a pointer has moved to."""
        return self.memory.start.owner if isinstance(self.memory, Pointer) else self.memory

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_contiguous(self) -> bool:
        dense = self.dtype.itemsize
        for size, stride in zip(reversed(self.shape), reversed(self.strides), strict=True):
            if size > 1 and stride != dense:
                return False
            dense *= size
        return True

    def first_along(self, axis: int) -> "View":
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = 1, 0
        return replace(self, shape=tuple(shape), strides=tuple(strides))

    def part(self, axis: int, first: int, last: int) -> "View":
        shape = (*self.shape[:axis], last - first, *self.shape[axis + 1 :])
        return replace(self, offset=self.offset + first * self.strides[axis], shape=shape)

    def broadcast_to(self, shape: Sequence[int]) -> "View":
        return replace(self, shape=tuple(shape), strides=(0,) * (len(shape) - len(self.shape)) + self.strides)


@dataclass(frozen=True)
class Number:
    value: float
    dtype: torch.dtype


@dataclass(frozen=True)
class Apply:
    """An elementwise function, by its name in vector_math.py."""

    function: str
    operands: tuple["Expression", ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class Lookup:
    """The element that lies `index * step` past each element of `first`; or NaN, unless 0 <= index < count."""

    first: View
    index: View
    step: int
    count: int

    @property
    def dtype(self) -> torch.dtype:
        return self.first.dtype


# All the views of one expression have the same shape.
Expression = View | Number | Apply | Lookup


def views_in(expression: Expression) -> list[View]:
    if isinstance(expression, Apply):
        return [view for operand in expression.operands for view in views_in(operand)]
    if isinstance(expression, Lookup):
        return [expression.first, expression.index]
    return [expression] if isinstance(expression, View) else []


def with_views(expression: Expression, change: Callable[[View], View]) -> Expression:
    if isinstance(expression, Apply):
        return replace(expression, operands=tuple(with_views(operand, change) for operand in expression.operands))
    if isinstance(expression, Lookup):
        return replace(expression, first=change(expression.first), index=change(expression.index))
    return change(expression) if isinstance(expression, View) else expression


@dataclass(eq=False)
class Compute:
    """Stores an expression; or its "sum", "max", "peak" (the largest magnitude) or "cumsum" along the last axis.

    `out` has the expression's shape. Where a row has one result, the stride of its last axis is 0.
    """

    out: View
    expression: Expression
    along_rows: str | None = None
    # Nothing uses `out` before this step, and nothing changes it afterwards. So it could be written sooner.
    may_be_early: bool = False

    @property
    def reads(self) -> list[View]:
        return views_in(self.expression)


@dataclass(eq=False)
class MatMul:
    """out = x @ weights, which are packed as matrices.py describes. All three have the same leading axes, if any."""

    out: View  # (..., rows, panels * width)
    x: View  # (..., rows, inputs)
    weights: View  # (..., panels, inputs, width)
    # What the next steps will read and write, and the other core may hold. It is fetched during the multiplication.
    read_next: list[View] = field(default_factory=list)
    written_next: list[View] = field(default_factory=list)
    in_blocks: bool = False  # the weights are unlikely to be cached; see llvm/matmul_kernel.py

    @property
    def reads(self) -> list[View]:
        return [self.x, self.weights]


@dataclass(eq=False)
class Repeat:
    turns: int
    body: list["Step"]
    pointers: list[Pointer]
    follows_samples: bool = False  # `turns` is only the most: a call makes as many as its samples need


@dataclass(eq=False)
class SideBySide:
    """Two lists of steps that do not depend on each other. A second core, if there is one, takes `helper`."""

    main: list["Step"]
    helper: list["Step"]
    is_urgent: bool = False  # it lies in the `main` of another, whose helper breaks off to do this first


Step = Compute | MatMul | Repeat | SideBySide


@dataclass
class Program:
    """A graph for one size of each axis."""

    sizes: dict[str, int]
    inputs: list[View]  # contiguous, as are the outputs. One that lies behind a pointer is read from the caller's array
    outputs: list[View]
    steps: list[Step]
    offsets: dict[Buffer, int] = field(default_factory=dict)  # in the workspace, once memory.py has planned it

    @property
    def reads_in_place(self) -> bool:
        return any(isinstance(view.memory, Pointer) for view in self.inputs)


def arithmetic_in(steps: list[Step]) -> Iterator[Compute | MatMul]:
    """Those inside other steps too."""
    for step in steps:
        if isinstance(step, Repeat):
            yield from arithmetic_in(step.body)
        elif isinstance(step, SideBySide):
            yield from arithmetic_in(step.helper + step.main)
        else:
            yield step


def multiplications(steps: list[Step]) -> int:
    """How many the matrix multiplications of these steps make. It stands for their time."""
    count = 0
    for step in steps:
        if isinstance(step, MatMul):
            count += step.x.shape[-2] * math.prod(step.weights.shape)
        elif isinstance(step, Repeat):
            count += step.turns * multiplications(step.body)
        elif isinstance(step, SideBySide):
            count += multiplications(step.helper + step.main)
    return count
