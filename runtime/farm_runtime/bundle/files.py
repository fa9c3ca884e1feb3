"""An open bundle. Its files are mapped at once and read lazily, so a rebuild beside it cannot mix two bundles."""

import hashlib
import mmap
from pathlib import Path
from typing import Any

import msgpack
import numpy as np

from farm_runtime.bundle.format import INDEX, SHARDS, WEIGHTS, Variant, file_in, read_index
from farm_runtime.errors import UsageError

_STRING = 8


class BundleFiles:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.index = read_index(path)
        names = {WEIGHTS, SHARDS, *(variant.module_file for variant in self.index.variants if variant.module)}
        self._mapped = {name: self._map(name) for name in names}
        weights = self._mapped[WEIGHTS]
        ends = (parameter.offset + parameter.length for parameter in self.index.parameters)
        if len(weights) != self.index.weights_length or max(ends, default=0) > len(weights):
            raise self._damaged(WEIGHTS)
        self._shards: dict[str, bytes] = msgpack.unpackb(self._checked(SHARDS, self.index.shards))

    def module(self, variant: Variant) -> bytes:
        return self._checked(variant.module_file, variant.module or "")

    def shard(self, digest: str) -> bytes:
        if digest not in self._shards:
            raise self._damaged(INDEX)
        return self._shards[digest]

    def parameter_bytes(self, number: int) -> memoryview:
        parameter = self.index.parameters[number]
        return memoryview(self._mapped[WEIGHTS])[parameter.offset : parameter.offset + parameter.length]

    def parameter_tensor(self, number: int, name: str) -> Any:
        """As a TensorProto."""
        import onnx

        parameter, data = self.index.parameters[number], bytes(self.parameter_bytes(number))
        if parameter.dtype == _STRING:
            tensor = onnx.TensorProto.FromString(data)
            tensor.name = name
            return tensor
        return onnx.TensorProto(name=name, data_type=parameter.dtype, dims=parameter.shape, raw_data=data)

    def parameter_array(self, number: int) -> np.ndarray[Any, Any]:
        import onnx

        return onnx.numpy_helper.to_array(self.parameter_tensor(number, ""))

    def _map(self, name: str) -> mmap.mmap:
        try:
            with file_in(self.path, name).open("rb") as file:
                return mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        except ValueError:
            raise self._damaged(name) from None
        except OSError as error:
            raise UsageError(f"cannot read {self.path / name}: {error.strerror}") from None

    def _checked(self, name: str, digest: str) -> bytes:
        content = self._mapped[name][:]
        if hashlib.sha256(content).hexdigest() != digest:
            raise self._damaged(name)
        return content

    def _damaged(self, name: str) -> UsageError:
        return UsageError(f"{self.path / name} is damaged or cut short; copy or build the bundle again")
