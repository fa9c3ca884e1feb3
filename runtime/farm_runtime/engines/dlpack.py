"""Describes memory to IREE's runtime without an owner. NumPy's own capsule would have IREE's threads call Python."""

import ctypes

from farm_runtime.forks import keep_for_ever

_CPU, _UNSIGNED = 1, 1


class _ManagedTensor(ctypes.Structure):
    """DLPack's `DLManagedTensor`."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.c_void_p),
        ("byte_offset", ctypes.c_uint64),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
    )


# The runtime copies the fields at once. Later it only looks for a deleter, so one of these serves every import.
_length = ctypes.c_int64()
_bytes = keep_for_ever(
    _ManagedTensor(device_type=_CPU, ndim=1, code=_UNSIGNED, bits=8, lanes=1, shape=ctypes.pointer(_length))
)
_NAME = b"dltensor"
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


def unowned(start: int, length: int) -> object:
    """A capsule of these bytes. Import it before making the next."""
    _bytes.data, _length.value = start, length
    return _new_capsule(ctypes.addressof(_bytes), _NAME, None)
