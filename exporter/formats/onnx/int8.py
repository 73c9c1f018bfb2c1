"""int8 matrix multiplications in ONNX.

Each input row is scaled by its own values or by a known bound. So it cannot clip, and does not depend on its batch.
"""

import numpy as np
import torch
from torch import nn

from genexport.exporter.formats.onnx.scope import Value
from genexport.exporter.graph import Rows
from genexport.exporter.precision import MAX_LEVEL, Int8MatMul

CONTRIB = "com.microsoft"
ZERO_POINT = MAX_LEVEL + 1


class BlockMatMul(nn.Module):
    """ONNX Runtime's MatMulNBits. It scales each block of each row itself, but gains little on many rows."""

    def __init__(self, matmul: Int8MatMul) -> None:
        super().__init__()
        self.matmul = matmul
        self.levels = (matmul.levels.permute(2, 0, 1).short() + ZERO_POINT).to(torch.uint8).contiguous()
        self.scales = matmul.scales[:, 0].T.contiguous()

    def forward(self, x: Value) -> Value:
        outputs, _, block = self.levels.shape
        sizes = {"K": self.matmul.inputs, "N": outputs, "bits": 8, "block_size": block}
        name = x.scope.node("MatMulNBits", x, self.levels, self.scales, domain=CONTRIB, accuracy_level=4, **sizes)
        return x.then(name, self.matmul(x.example))


class IntegerMatMul(nn.Module):
    """A MatMul of dequantised operands, in standard operators. For a CPU, ONNX Runtime makes it an integer one."""

    def __init__(self, matmul: Int8MatMul) -> None:
        super().__init__()
        self.matmul = matmul
        self.levels = matmul.levels[0, : matmul.inputs]
        self.scales = matmul.scales[0, 0]

    def forward(self, x: Value) -> Value:
        if self.matmul.rows is Rows.BOUNDED:
            return self._of_bounded(x)
        peaks = x.abs().amax(-1, keepdim=True)
        result: Value = self._of_bounded(x / peaks) * peaks  # a row of zeros gets any levels, and then zero again
        return result

    def _of_bounded(self, x: Value) -> Value:
        # Unsigned, since x86 multiplies those by signed weights ten times as fast.
        node = x.scope.node
        grid = (np.array(1 / MAX_LEVEL, np.float32), np.array(ZERO_POINT, np.uint8))
        rows = node("DequantizeLinear", node("QuantizeLinear", x, *grid), *grid)
        weight = node("DequantizeLinear", self.levels, self.scales, np.zeros(len(self.scales), np.int8), axis=1)
        return x.then(node("MatMul", rows, weight), self.matmul(x.example))
