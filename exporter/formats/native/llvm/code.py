"""Writes one LLVM function. Addresses are plain 64-bit integers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

Value = Any  # llvmlite has no type annotations

BIT, BYTE, SHORT, INT, LONG = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
HALF, FLOAT, VOID, POINTER = ir.HalfType(), ir.FloatType(), ir.VoidType(), ir.PointerType()


def long(x: Value | int) -> Value:
    return LONG(int(x)) if isinstance(x, int) else x


def vector(element: Value, lanes: int) -> Value:
    return ir.VectorType(element, lanes)


def suffix(kind: Value) -> str:
    """How the name of an intrinsic spells a type."""
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{suffix(kind.element)}"
    return str(kind.intrinsic_name)


class Code(ir.IRBuilder):  # type: ignore[misc]
    def __init__(
        self, module: Value, name: str, arguments: Sequence[Value], result: Value = VOID, public: bool = False
    ) -> None:
        function = ir.Function(module, ir.FunctionType(result, arguments), name)
        function.attributes.add("nounwind")
        if not public:
            function.linkage = "internal"
        super().__init__(function.append_basic_block())
        self.arguments = function.args

    def allow(self, features: Sequence[str]) -> None:
        """Lets this function use more instructions than the rest of the file."""
        if features:
            listed = ",".join(f"+{feature}" for feature in features)
            # `add` takes only the attributes without a value.
            self.function.attributes.update([f'"target-features"="{listed}"', '"min-legal-vector-width"="512"'])

    def intrinsic(self, name: str, result: Value, *operands: Value) -> Value:
        declared = self.module.globals.get(name)
        if declared is None:
            declared = ir.Function(self.module, ir.FunctionType(result, [x.type for x in operands]), name)
        return self.call(declared, operands)

    def call_address(self, address: Value, *arguments: Value | int) -> None:
        kind = ir.FunctionType(VOID, [LONG] * len(arguments))
        self.call(self.inttoptr(address, kind.as_pointer()), [long(x) for x in arguments])

    def times(self, a: Value | int, b: Value | int) -> Value | int:
        return a * b if isinstance(a, int) and isinstance(b, int) else self.mul(long(a), long(b))

    def plus(self, address: Value | int, offset: Value | int, times: Value | int = 1) -> Value:
        """address + offset * times"""
        if not (isinstance(times, int) and times == 1):
            offset = self.times(offset, times)
        return long(address) if isinstance(offset, int) and offset == 0 else self.add(long(address), long(offset))

    def holds(self, a: Value | int, relation: str, b: Value | int) -> Value:
        return self.icmp_signed(relation, long(a), long(b))

    def least(self, a: Value | int, b: Value | int) -> Value:
        return self.select(self.holds(a, "<", b), long(a), long(b))

    def pointer(self, address: Value) -> Value:
        return self.inttoptr(address, POINTER)

    def read(self, address: Value, kind: Value = LONG) -> Value:
        return self.load(self.pointer(address), align=1, typ=kind)

    def write(self, address: Value, value: Value) -> None:
        self.store(value, self.pointer(address), align=1)

    def lanes_of(self, x: Value, order: Sequence[int], second: Value | None = None) -> Value:
        """The lanes of `x` in this order. The lanes of `second` are numbered after those of `x`."""
        return self.shuffle_vector(x, x if second is None else second, vector(INT, len(order))(list(order)))

    def spread(self, scalar: Value, lanes: int) -> Value:
        one_lane = self.insert_element(vector(scalar.type, 1)(None), scalar, INT(0))
        return self.lanes_of(one_lane, [0] * lanes)

    def variable(self, value: Value | int) -> "Variable":
        value = long(value)
        current = self.block
        self.position_at_start(self.function.entry_basic_block)  # only there can LLVM move it to a register
        variable = Variable(self, self.alloca(value.type), value.type)
        self.position_at_end(current)
        variable.set(value)
        return variable

    @contextmanager
    def while_(self, condition: Callable[[], Value]) -> Iterator[None]:
        test, body, after = (self.append_basic_block() for _ in range(3))
        self.branch(test)
        self.position_at_end(test)
        self.cbranch(condition(), body, after)
        self.position_at_end(body)
        yield
        self.branch(test)
        self.position_at_end(after)

    @contextmanager
    def counting(self, count: Value | int) -> Iterator[Value | int]:
        """for index in range(count)"""
        if isinstance(count, int) and count == 1:
            yield 0
            return
        counter = self.variable(0)
        with self.while_(lambda: self.holds(counter.get(), "<", count)):
            index = counter.get()
            yield index
            counter.set(self.plus(index, 1))


@dataclass(frozen=True)
class Variable:
    code: Code
    place: Value
    kind: Value

    def get(self) -> Value:
        return self.code.load(self.place, typ=self.kind)

    def set(self, value: Value) -> None:
        self.code.store(value, self.place)
