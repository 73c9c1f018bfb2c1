"""Weights that are kept outside the ONNX files, as ONNX's external data.

An ONNX file is one protobuf message, which cannot pass 2 GB. A data file has no such limit, an engine can map it into
memory, and all the graphs of an artifact can share it.
"""

import hashlib
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

# Smaller tensors stay in the graph. They may be shapes or indices, which an engine reads while it plans the graph.
SMALLEST_BYTES = 1024
# A tensor can be mapped only from a multiple of this, on Windows. Small ones are packed more tightly.
MAPPING_ALIGNMENT = 2**16
MAPPED_FROM_BYTES = 2**20
ALIGNMENT = 64


class DataFile:
    """It is written as tensors arrive, so they are never all in memory as ONNX. Equal tensors are stored once."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._offsets: dict[bytes, int] = {}  # by the hash of the content
        path.write_bytes(b"")

    def initializer(self, array: np.ndarray, name: str) -> onnx.TensorProto:
        """What stands for the array in a graph."""
        if array.nbytes < SMALLEST_BYTES:
            return numpy_helper.from_array(array, name)
        tensor = onnx.TensorProto(
            name=name,
            dims=array.shape,
            data_type=helper.np_dtype_to_tensor_dtype(array.dtype),
            data_location=onnx.TensorProto.EXTERNAL,
        )
        place = {"location": self.path.name, "offset": self._offset_of(array), "length": array.nbytes}
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
        return tensor

    def _offset_of(self, array: np.ndarray) -> int:
        content = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        digest = hashlib.sha256(content).digest()
        if digest not in self._offsets:
            alignment = MAPPING_ALIGNMENT if array.nbytes >= MAPPED_FROM_BYTES else ALIGNMENT
            with self.path.open("ab") as file:
                file.write(bytes(-file.tell() % alignment))
                self._offsets[digest] = file.tell()
                file.write(content)
        return self._offsets[digest]
