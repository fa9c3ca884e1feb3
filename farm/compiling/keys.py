"""All that each kind of cache entry depends on."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from farm.cache import Key
from farm.manifest import Job
from farm.manifest.options import Options
from farm_runtime.bundle.target import Target
from farm_runtime.errors import UsageError
from workers.version import CHECKER_VERSION, LOWERING_VERSION, __version__, installed

if TYPE_CHECKING:
    from passes.shards import Shard
    from workers.messages.requests import Recipe

PLANNER_VERSION = 1
"""Raise it when the same model and options would be cut, or their plan stored, differently."""


def code_key(shard: "Shard", target: Target, recipe: "Recipe", options: Options) -> Key:
    """The shard's digest covers its boundary and opsets too. They stand apart so that a miss can name them."""
    import onnx

    opsets = {opset.domain: opset.version for opset in onnx.load_from_string(shard.graph).opset_import}
    sides = (shard.inputs, shard.parameters, shard.outputs)
    boundary = [[each and (int(each.dtype), each.shape, each.value) for each in side] for side in sides]
    ingredients = {
        "graph": shard.digest,
        "opsets": _text(opsets),
        "boundary": digest(_text(boundary)),
        "target": _text(target.flags),
        "flags": _text([*recipe.flags, *(step for step in ("expand", "kernels") if getattr(recipe, step))]),
        "allowances": _text([options.analysis_sampling_rate, options.analysis_allowances]),
    }
    return Key("code", ingredients | _toolchain(options))


def verdict_key(code: Key) -> Key:
    return Key("verdict", {"code": code.digest} | _checker())


def tuning_key(codes: Sequence[Key]) -> Key:
    return Key("tuning", {"candidates": _text([code.digest for code in codes])})


def plan_key(skeleton_digest: str, job: Job, dims: Mapping[str, int], target: Target, host: Target) -> Key:
    """`host` is there because a device's shards are checked through it."""
    ingredients = {
        "model": skeleton_digest,
        "dims": _text([dict(dims), dict(job.input_shapes)]),
        "target": _text([target.flags, host.flags]),
        "options": _text(job.options.affecting_plan()),
        "planner": f"{__version__} {PLANNER_VERSION} onnx {installed('onnx')} onnx-ir {installed('onnx-ir')}",
    }
    return Key("plan", ingredients | _toolchain(job.options) | _checker())


def link_key(module_text: str) -> Key:
    return Key("link", {"module": digest(module_text), "compiler": installed("iree-base-compiler")})


def digest(content: str | bytes) -> str:
    return hashlib.sha256(content.encode() if isinstance(content, str) else content).hexdigest()


def _toolchain(options: Options) -> dict[str, str]:
    custom = f" {_file_digest(options.compiler)}" if options.compiler else ""
    return {"compiler": installed("iree-base-compiler") + custom, "lowering": str(LOWERING_VERSION)}


def _checker() -> dict[str, str]:
    return {
        "checker": str(CHECKER_VERSION),
        "onnxruntime": installed("onnxruntime"),
        "runtime": installed("iree-base-runtime"),
    }


def _file_digest(path: str) -> str:
    try:
        stat = Path(path).stat()
        return _content_digest(path, stat.st_size, stat.st_ctime_ns)
    except OSError as error:
        raise UsageError(f'option "compiler": cannot read {path}: {error.strerror}') from None


@cache
def _content_digest(path: str, _size: int, _changed: int) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _text(value: object) -> str:
    return json.dumps(value, sort_keys=True)
