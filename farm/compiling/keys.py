"""All that each kind of cache entry depends on."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from pydantic_core import to_jsonable_python

from farm.cache import Key
from farm.manifest import Expect, Job
from farm.manifest.options import Options
from farm_runtime.bundle.target import Target
from workers import backend
from workers.messages.results import Piece
from workers.version import CHECKER, LOWERING, PLANNING, Sources, __version__, installed

if TYPE_CHECKING:
    from passes.shards import Shard
    from workers.messages.requests import Recipe

PLANNER = Sources(
    ("farm", *PLANNING.within),
    without=(
        "farm.cli",
        "farm.dispatch",
        "farm.mixing",
        "farm.reporting.pages",
        "farm.scheduling",
        "farm.verifying",
    ),
)
"""What decides a plan, beyond what decides its code and its verdicts."""
_MEASURER = Sources(("farm.mixing", "farm.verifying", "farm_runtime.serving"))


def code_key(
    shard: "Shard", target: Target, recipe: "Recipe", options: Options, tools: Mapping[str, str]
) -> Key:
    """The shard's digest covers its boundary and opsets too. They stand apart so that a miss can name them.

    `tools` is the `toolchain` of these options and this target.
    """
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
    if recipe.precision != "exact":
        ingredients["precision"] = recipe.precision
    if recipe.choices:
        ingredients["choices"] = _text(recipe.choices)
    return Key("code", ingredients | dict(tools) | _lowering())


def verdict_key(code: Key) -> Key:
    return Key("verdict", {"code": code.digest} | _checker())


def size_key(code: Key, sizes: object, *, check: bool) -> Key:
    """Of the figures of dynamic code at some sizes and, with `check`, of its verdict there."""
    return Key("size", {"code": code.digest, "sizes": _text(sizes)} | (_checker() if check else {}))


def kernel_key(signature: str, code: Key) -> Key:
    """Of a kernel's best choice. `code` is any shard's that holds the kernel; nothing of that shard is kept."""
    of_the_shard = ("graph", "opsets", "boundary", "allowances", "onnx", "onnx-ir")
    shared = {name: value for name, value in code.ingredients.items() if name not in of_the_shard}
    return Key("tuning", {"kernel": signature} | shared)


def race_key(untuned: Key) -> Key:
    """Of the times of a shard's rival builds."""
    return Key("tuning", {"untuned": untuned.digest, "planner": PLANNER.digest} | _checker())


def plan_key(
    skeleton_digest: str,
    job: Job,
    dims: Mapping[str, int],
    target: Target,
    host: Target,
    pins: Mapping[str, float] = {},
) -> Key:
    """`host` is there because a device's shards are checked through it."""
    ingredients = {
        "model": skeleton_digest,
        "dims": _text([dict(dims), dict(job.input_shapes)]),
        "pins": _text(dict(pins)),
        "padding": _text(job.padding),
        "target": _text([target.flags, host.flags]),
        "options": _text(job.options.affecting_plan()),
        "planner": f"{__version__} {PLANNER.digest}",
    }
    return Key("plan", ingredients | toolchain(job.options, target) | _lowering() | _checker())


def job_digest(job: Job, host: Target) -> str:
    """Of all that a job's bundle depends on, besides its model's files."""
    plans = [plan_key("", job, {}, target, host).digest for target in job.targets]
    bare = replace(
        job, options=Options(), inputs=(), expect=Expect(), in_memory=None, place="", places_of_dims={}
    )
    return digest(_text([plans, to_jsonable_python(bare)]))


def measurer() -> dict[str, str]:
    """What decides the errors that are measured of a bundle."""
    return {"measurer": _MEASURER.digest} | _checker()


def reliance_key(plan: Key) -> Key:
    """Of the list of the constants that a plan rests on."""
    return Key("reliance", {"plan": plan.digest})


def cut_key(plan: Key) -> Key:
    """Of the counts of a cut that was not compiled."""
    return Key("cut", {"plan": plan.digest})


def link_key(functions: str, pieces: Mapping[str, Piece], target: Target) -> Key:
    """`functions` spells out those of the module."""
    ingredients = {
        "functions": digest(functions),
        "pieces": _text({prefix: digest(piece.pack()) for prefix, piece in pieces.items()}),
        "is_cpu": _text(target.is_cpu),
        "cpu": _text([target.architecture, *backend.needed_features(target)]),
    }
    return Key("link", ingredients | {"lowering": LOWERING.digest, "compiler": backend.compiler_release()})


def digest(content: str | bytes) -> str:
    return hashlib.sha256(content.encode() if isinstance(content, str) else content).hexdigest()


def toolchain(options: Options, target: Target) -> dict[str, str]:
    return backend.identify(options.compiler, (*target.flags, *options.compiler_flags))


def _lowering() -> dict[str, str]:
    """onnx supplies the function bodies that are expanded, and infers some shapes."""
    return {"lowering": LOWERING.digest, "onnx": installed("onnx"), "onnx-ir": installed("onnx-ir")}


def _checker() -> dict[str, str]:
    return {
        "checker": CHECKER.digest,
        "onnxruntime": installed("onnxruntime"),
        "runtime": installed("iree-base-runtime"),
    }


def _text(value: object) -> str:
    return json.dumps(value, sort_keys=True)
