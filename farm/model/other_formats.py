"""Says what a file is that was given as an ONNX model and is none, and what to do with it."""

import contextlib
import re
from pathlib import PurePosixPath

from farm.model.source import Source
from farm_runtime.errors import UsageError

_HEAD_BYTES = 512
_CONVERT = 'convert it with `python -c "import onnx; onnx.save(onnx.load(IN, format=%r), OUT)"`'
_EXPORT = "export the model with `torch.onnx.export` or `optimum-cli export onnx`"
_TORCH = f"a PyTorch checkpoint; {_EXPORT}. If `torch.export.save` wrote it, end its name in .pt2"
_PICKLE = f"a Python pickle, such as a PyTorch checkpoint; {_EXPORT}, or with skl2onnx"
_SAFETENSORS = "a safetensors file; give the folder or repository that holds it and its config.json"
_ORT = "in onnxruntime's own .ort format; give the .onnx file that it was converted from"
_TEXT = f"in ONNX's text syntax; {_CONVERT % 'onnxtxt'}"
_TEXT_PROTO = f"in protobuf's text format; {_CONVERT % 'textproto'}"
_JSON = f"JSON; if it is ONNX's, {_CONVERT % 'json'}, and if it is a manifest, end its name in .json"
_TENSORFLOW = "a TensorFlow, Keras or LiteRT model; convert it with tf2onnx"

_BY_CONTENT = (
    (rb".{4}ORTM", _ORT),
    (rb".{4}\x00{4}\{", _SAFETENSORS),
    (rb"PK\x03\x04.*(data\.pkl|/data/|/code/)", _TORCH),
    (rb"\x80[\x02-\x05]", _PICKLE),
    (rb"GGUF", f"a GGUF file for llama.cpp; from the original weights, {_EXPORT}"),
    (rb".{4}TFL3|\x89HDF", _TENSORFLOW),
    (rb"\x93NUMPY|PK\x03\x04.*\.npy", "a file of NumPy arrays; sample inputs go under a job's `inputs`"),
    (rb"(\xef\xbb\xbf)?\s*<\s*(ir_version|opset_import)", _TEXT),
    (rb"(\xef\xbb\xbf)?\s*ir_version\s*:", _TEXT_PROTO),
    (rb"(\xef\xbb\xbf)?\s*\{\s*\"", _JSON),
    (rb"(?i:\s*<(!doctype html|html))", "a web page; download the file itself, not the page that shows it"),
)
_BY_SUFFIX = {
    ".ort": _ORT,
    ".safetensors": _SAFETENSORS,
    **dict.fromkeys((".pt", ".pth", ".pte", ".ckpt"), _TORCH),
    **dict.fromkeys((".onnxtxt", ".onnxtext"), _TEXT),
    **dict.fromkeys((".textproto", ".txtpb", ".pbtxt", ".prototxt"), _TEXT_PROTO),
    **dict.fromkeys((".tflite", ".keras", ".h5"), _TENSORFLOW),
    **dict.fromkeys((".onnx_data", ".data"), "external data; give the .onnx file that lies beside it"),
    **dict.fromkeys(
        (".engine", ".plan", ".vmfb", ".mlmodel", ".xml"),
        "another tool's output; give the ONNX model that it was made from",
    ),
}
_ARCHIVE = re.compile(rb"PK\x03\x04|\x1f\x8b|\xfd7zXZ|\x28\xb5\x2f\xfd|BZh|.{257}ustar", re.DOTALL)


def not_a_model(source: Source, cause: str) -> UsageError:
    """`cause` is why it could not be read as ONNX, which matters only if it is nothing else either."""
    head = b""
    with contextlib.suppress(OSError), source.path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    name = PurePosixPath(source.name.lower())
    if name.suffix == ".pt2" and head.startswith(b"PK"):
        return UsageError(f"{source.name}: this .pt2 archive is damaged or cut short")
    kind = (
        next((kind for pattern, kind in _BY_CONTENT if re.match(pattern, head, re.DOTALL)), None)
        or (_TENSORFLOW if name.name == "saved_model.pb" else _BY_SUFFIX.get(name.suffix))
        or (_ARCHIVE.match(head) and "an archive; unpack it, and give the .onnx file inside")
    )
    if head and kind:
        return UsageError(f"{source.name}: not an ONNX model in its binary form: it is {kind}")
    return UsageError(f"{source.name}: not an ONNX model, or a damaged one: {cause}")
