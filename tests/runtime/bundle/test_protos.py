"""Tensors that are read without onnx."""

import numpy as np
import onnx
import pytest

from farm_runtime.bundle.protos import Message, tensor_array


@pytest.mark.parametrize("dtype", [1, 3, 5, 7, 9, 10, 11, 12, 13, 16, 22])
@pytest.mark.parametrize("is_raw", [False, True])
def test_a_tensor_is_read_however_it_is_stored(dtype, is_raw):
    array = np.array([[-3, 0, 7], [1, 2, -1]]).astype(onnx.helper.tensor_dtype_to_np_dtype(dtype))
    tensor = (
        onnx.numpy_helper.from_array(array) if is_raw else onnx.helper.make_tensor("t", dtype, (2, 3), array)
    )
    np.testing.assert_array_equal(tensor_array(Message(tensor.SerializeToString())), array, strict=True)
