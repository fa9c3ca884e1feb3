"""Writes checkpoints with NumPy alone."""

import json

import ml_dtypes
import numpy as np

NAMES = {np.float32: "F32", np.float16: "F16", ml_dtypes.bfloat16: "BF16", np.float64: "F64", np.int64: "I64"}


def save_tensors(path, tensors):
    header, end = {}, 0
    for name, array in tensors.items():
        start, end = end, end + array.nbytes
        header[name] = {"dtype": NAMES[array.dtype.type], "shape": array.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + b"".join(a.tobytes() for a in tensors.values()))


def save_checkpoint(folder, tensors, *, sharded=False, **config):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"model_type": "toy", **config}))
    if not sharded:
        save_tensors(folder / "model.safetensors", tensors)
        return folder
    places = {name: f"model-{number % 2}.safetensors" for number, name in enumerate(tensors)}
    for file in set(places.values()):
        save_tensors(folder / file, {name: each for name, each in tensors.items() if places[name] == file})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


def arrays_of(checkpoint):
    types = {name: kind for kind, name in NAMES.items()}
    return {
        name: np.frombuffer(each.extent.read(), types[each.dtype]).reshape(each.shape)
        for name, each in checkpoint.tensors.items()
    }
