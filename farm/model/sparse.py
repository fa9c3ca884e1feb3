"""Makes sparse constants dense, as onnxruntime does. `onnx_ir` cannot read them."""

import math

import numpy as np
import onnx

_MOST_BYTES = 1 << 30


def make_dense(graph: onnx.GraphProto | onnx.FunctionProto) -> None:
    """In place, bodies included. Raises ValueError or IndexError for a malformed one."""
    if isinstance(graph, onnx.GraphProto):
        graph.initializer.extend(map(_dense, graph.sparse_initializer))
        graph.ClearField("sparse_initializer")
    for node in graph.node:
        for held in node.attribute:
            if held.type == held.GRAPH:
                make_dense(held.g)
            elif held.type == held.SPARSE_TENSOR and node.op_type == "Constant" and not held.ref_attr_name:
                held.CopyFrom(onnx.helper.make_attribute("value", _dense(held.sparse_tensor)))


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    values, indices = (onnx.numpy_helper.to_array(part) for part in (sparse.values, sparse.indices))
    count = math.prod(sparse.dims)
    if count * values.itemsize > _MOST_BYTES:
        raise ValueError(f'sparse tensor "{sparse.values.name}" would fill more than 1 GiB; store it dense')
    places = indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), tuple(sparse.dims))
    dense = np.zeros(count, values.dtype)
    dense[places] = values
    return onnx.numpy_helper.from_array(dense.reshape(sparse.dims), sparse.values.name)
