"""Every row of the operator table, against PyTorch, at other sizes than those it was written with."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch.nn import functional as F

from genexport.exporter.formats.onnx import lowering
from genexport.exporter.formats.onnx.operators import OPERATORS
from genexport.exporter.formats.onnx.scope import Scope
from genexport.exporter.formats.unsupported import UnsupportedCallError
from genexport.exporter.graph import Graph
from genexport.runtime.bundle.signature import BATCH, Port, Range, Signature

RANDOM = torch.Generator().manual_seed(0)
MATRIX, TABLE, ROW = (torch.randn(shape, generator=RANDOM) for shape in ((6, 3), (4, 5), (6,)))
INPUTS = (Port("x", (BATCH, 4, 5, 6)), Port("ids", (BATCH, 4, 5, 2), "int64"))

CALLS = {
    "abs": lambda x, ids: x.abs(),
    "abs of integers": lambda x, ids: (ids - 2).abs(),
    "exp": lambda x, ids: x.exp(),
    "gelu": lambda x, ids: F.gelu(x),
    "log": lambda x, ids: x.abs().log(),
    "neg": lambda x, ids: -x,
    "relu": lambda x, ids: F.relu(x),
    "round halves to even": lambda x, ids: (ids.to(torch.float32) - 1.5).round(),
    "sigmoid": lambda x, ids: x.sigmoid(),
    "sign": lambda x, ids: x.sign(),
    "sqrt": lambda x, ids: x.abs().sqrt(),
    "tanh": lambda x, ids: x.tanh(),
    "add": lambda x, ids: 2 + x + ROW,
    "sub": lambda x, ids: ROW - (1.5 - x) - 3,
    "mul": lambda x, ids: x * x * 0.5,
    "truediv": lambda x, ids: 2 / (x.abs() + 1) / 3,
    "mod of negatives": lambda x, ids: (ids - 2) % 3,
    "mod of a size": lambda x, ids: x[: -x.size(0) % 4 + 1],
    "ge": lambda x, ids: ids >= 2,
    "lt": lambda x, ids: x < 0.3,
    "minimum": lambda x, ids: torch.minimum(x, ROW),
    "where": lambda x, ids: torch.where(x < 0, 7.0, x),
    "where of integers": lambda x, ids: torch.where(ids < 1, ids, 9),
    "to": lambda x, ids: x.to(torch.float16),
    "long cuts towards zero": lambda x, ids: (x * 3).long(),
    "type_as": lambda x, ids: ROW.type_as(x) * 2,
    "addmm": lambda x, ids: torch.addmm(ROW[:3], x.reshape(-1, 6), MATRIX, beta=0.25),
    "addmm_": lambda x, ids: (x.reshape(-1, 6)[:, :3] * 2).addmm_(x.reshape(-1, 6), MATRIX),
    "matmul": lambda x, ids: torch.matmul(x, MATRIX),
    "matmul of matrices": lambda x, ids: torch.matmul(MATRIX.T, x.reshape(6, -1)),
    "cat": lambda x, ids: torch.cat([x, x * 2], -2),
    "cat of one": lambda x, ids: torch.cat([x]),
    "chunk, unevenly": lambda x, ids: x.chunk(2, 2)[1],
    "split": lambda x, ids: x.split([1, 3, 2], -1)[1],
    "index": lambda x, ids: x[-1],
    "slice": lambda x, ids: x[1:, :, -3:-1],
    "slice with steps": lambda x, ids: x[::2, 1::2, :, 1:5:3],
    "slice after an ellipsis": lambda x, ids: x[..., ::2],
    "slice around an ellipsis": lambda x, ids: x[1:, ..., :2],
    "slice of everything": lambda x, ids: x[:, ...],
    "reshape": lambda x, ids: x.reshape(x.size(0), -1, x.size(-1)),
    "reshape by a tuple": lambda x, ids: x.reshape((-1, 10)),
    **{
        f"flatten {first} to {last}": lambda x, ids, axes=(first, last): x.flatten(*axes)
        for first, last in ((0, 0), (0, 1), (0, 2), (0, 3), (1, 1), (1, 2), (1, -1), (-2, -1), (-3, -2), (2, 3))
    },
    "flatten everything": lambda x, ids: x.flatten(),
    "permute": lambda x, ids: x.permute(2, -1, 0, 1),
    "permute by a tuple": lambda x, ids: x.permute((1, 0, 3, 2)),
    "pad": lambda x, ids: F.pad(x, (1, 2, 0, 3), value=1.5),
    "pad that cuts": lambda x, ids: F.pad(ids, (1, -1)),
    **{
        f"pad in the mode {mode}": lambda x, ids, mode=mode: F.pad(x, (2, 1, 0, 3), mode=mode)
        for mode in ("reflect", "replicate", "circular")
    },
    "clamp": lambda x, ids: x.clamp(-0.5, 0.25),
    "clamp above": lambda x, ids: ids.clamp(max=1),
    "hardtanh": lambda x, ids: F.hardtanh(x),
    "hardtanh to the unit": lambda x, ids: F.hardtanh(x, 0.0, 1.0),
    "cumsum": lambda x, ids: x.cumsum(-2),
    "gather": lambda x, ids: x.gather(-1, ids),
    "embedding": lambda x, ids: F.embedding(ids, TABLE, padding_idx=1),
    "layer_norm": lambda x, ids: F.layer_norm(x, [6], ROW, ROW * 2, 0.1),
    "softmax": lambda x, ids: x.softmax(1),
    "log_softmax": lambda x, ids: x.log_softmax(-2),
    "squeeze": lambda x, ids: x[:, :1].squeeze(-3),
    "unsqueeze": lambda x, ids: x.unsqueeze(-2),
    "sum": lambda x, ids: x.sum(1, keepdim=True),
    "sum of booleans": lambda x, ids: (x < 0).sum(-1),
    "mean": lambda x, ids: x.mean(0),
    "amax": lambda x, ids: x.amax(-1),
}
REFUSED = {
    "an operator that is not in the table": lambda x, ids: x.cos(),
    "an operator in place": lambda x, ids: torch.relu_(x),
    "inplace=True": lambda x, ids: F.hardtanh(x, inplace=True),
    "approximate gelu": lambda x, ids: F.gelu(x, approximate="tanh"),
    "alpha of add": lambda x, ids: torch.add(x, x, alpha=2),
    "alpha of addmm": lambda x, ids: torch.addmm(ROW[:3], x.reshape(-1, 6), MATRIX, alpha=2),
    "decimals": lambda x, ids: x.round(decimals=1),
    "a fraction of integers": lambda x, ids: ids * 0.5,
    "a fractional bound of integers": lambda x, ids: ids.clamp(max=1.5),
    "a division of integers": lambda x, ids: ids / 2,
    "a remainder of floats": lambda x, ids: x % 2.0,
    "exp of integers": lambda x, ids: ids.exp(),
    "mixed types": lambda x, ids: x[..., :2] + ids,
    "mixed types in cat": lambda x, ids: torch.cat([x, ids], -1),
    "where of two numbers": lambda x, ids: torch.where(x < 0, 1.0, 2.0),
    "where as a method": lambda x, ids: x.where(x < 0, 1.0),
    "a tensor as a bound": lambda x, ids: x.clamp(min=ROW),
    "a number among slices": lambda x, ids: x[:, 0],
    "a new axis": lambda x, ids: x[None],
    "a tensor as an index": lambda x, ids: x[ids * 0],
    "squeeze of a longer axis": lambda x, ids: x.squeeze(1),
    "a sum over two axes": lambda x, ids: x.sum((1, 2)),
    "a sum in another type": lambda x, ids: x.sum(1, dtype=torch.float16),
    "a running sum of booleans": lambda x, ids: (x < 0).cumsum(1),
    "split by one size": lambda x, ids: x.split(2, 1)[0],
    "max_norm": lambda x, ids: F.embedding(ids, TABLE.clone(), max_norm=1.0),
    "a norm over two axes": lambda x, ids: F.layer_norm(x, [5, 6], torch.ones(5, 6), torch.ones(5, 6)),
    "float64": lambda x, ids: x.to(torch.float64),
    "==": lambda x, ids: x * (ids == 1),
    "a branch": lambda x, ids: x if x.size(0) < 3 else -x,
    "a loop": lambda x, ids: torch.cat(list(x)),
}


class Call(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, ids):
        return (self.function(x, ids),)


def lowered(function, like=None):
    like = torch.zeros(()) if like is None else like
    output = Port("y", tuple(f"axis{i}" for i in range(like.dim())), str(like.dtype).removeprefix("torch."))
    return lowering.lower(Graph("call", Call(function), Signature(INPUTS, (output,), {BATCH: Range(1, 2, 8)})))


def inputs(batch):
    return torch.randn(batch, 4, 5, 6, generator=RANDOM), torch.randint(4, (batch, 4, 5, 2), generator=RANDOM)


@pytest.mark.parametrize("name", CALLS)
def test_a_call_gives_what_pytorch_gives(name):
    model = lowered(CALLS[name], CALLS[name](*inputs(2)))
    onnx.checker.check_model(model, full_check=True)
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    for x, ids in map(inputs, (3, 5)):
        (y,) = session.run(None, {"x": x.numpy(), "ids": ids.numpy()})
        torch.testing.assert_close(torch.from_numpy(np.asarray(y)), CALLS[name](x, ids), atol=1e-5, rtol=1e-5)


def test_those_calls_cover_the_table(monkeypatch):
    used, record = set(), Scope.call

    def noting(scope, name, *arguments, **keywords):
        used.add(name)
        return record(scope, name, *arguments, **keywords)

    monkeypatch.setattr(Scope, "call", noting)
    for function in CALLS.values():
        lowered(function)
    assert used == OPERATORS.keys()


@pytest.mark.parametrize("name", REFUSED)
def test_what_the_table_does_not_handle_is_refused(name):
    with pytest.raises(UnsupportedCallError):
        lowered(REFUSED[name])
