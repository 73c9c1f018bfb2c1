"""Eager layers as parts of a graph."""

from torch import Tensor, nn
from torch.nn import functional as F

from genexport.exporter.graph import Affine, Constants, Rows


def affine_of(linear: nn.Linear, rows: Rows = Rows.FEW, exact: bool = False) -> Affine:
    return Affine(linear.weight.T, linear.bias, rows=rows, exact=exact)


class LayerNorm(Constants):
    scale: Tensor
    shift: Tensor

    def __init__(self, eager: nn.LayerNorm) -> None:
        super().__init__()
        self.shape = list(eager.normalized_shape)
        self.eps = eager.eps
        self.constant("scale", eager.weight)
        self.constant("shift", eager.bias)

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.shape, self.scale, self.shift, self.eps)
