"""Every option, with its type, default and meaning."""

from enum import Enum
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ByteSize, ConfigDict, Field


class Effect(Enum):
    """What an option can change. Each option declares one."""

    PLAN = "the cuts or the code, so it is part of the cache's keys"
    BUILD = "only how the build runs or what it reports"


def _option(default: object, meaning: str, **limits: Any) -> Any:
    return Field(default, description=meaning, **limits)


class Options(BaseModel):
    """Layered: these defaults, then the manifest's, then the job's, then `--set`."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    min_cluster_size: Annotated[int, Effect.PLAN] = _option(
        4, "A smaller cluster that borders only fallback nodes falls back with them.", ge=1
    )
    max_cluster_size: Annotated[int | None, Effect.PLAN] = _option(
        None, "The most nodes in one cluster. Unset, the cost model's limit holds.", ge=1
    )
    find_repeats: Annotated[bool, Effect.PLAN] = _option(
        True, "Cut at repeated blocks, so that each is compiled once."
    )
    fuel: Annotated[int | None, Effect.PLAN] = _option(
        None, "Mark only this many nodes for compilation, to bisect a fault by hand.", ge=0
    )
    force: Annotated[tuple[str, ...], Effect.PLAN] = _option(
        (), "Glob patterns of node names or op types to compile, however small their cluster."
    )
    opt_out: Annotated[tuple[str, ...], Effect.PLAN] = _option(
        (), "Glob patterns of node names or op types to run on onnxruntime."
    )
    scopes: Annotated[dict[str, tuple[str, ...]], Effect.PLAN] = _option(
        {}, "Glob patterns by scope name. Nodes of different scopes never share a cluster."
    )

    share_lengths: Annotated[bool, Effect.PLAN] = _option(
        True,
        "Compile once for all the sizes that a job gives a dim. Off, each size gets static code of its own.",
    )
    data_tiling: Annotated[bool, Effect.PLAN] = _option(
        True,
        "Repack weights for the CPU's vector units at load. Off, they stay mapped from disk and run slower.",
    )
    precision: Annotated[Literal["exact", "bf16", "int8", "auto"], Effect.PLAN] = _option(
        "exact",
        "`int8` runs products with weights in 8 bits. `bf16` runs products in bfloat16, on CPUs that have it."
        " `auto` finds the fastest mix that keeps the accuracy gates.",
    )
    decoder_weights: Annotated[Literal["float32", "int4"], Effect.PLAN] = _option(
        "float32", "How a checkpoint's weights are exported, if it is a decoder. `int4` gives 4 bits."
    )
    compiler_flags: Annotated[tuple[str, ...], Effect.PLAN] = _option(
        (), "Further flags for every run of `iree-compile`."
    )
    compiler: Annotated[str | None, Effect.PLAN] = _option(
        None,
        "The path of another `iree-compile` of the same release, present on the driver and on every worker.",
    )
    max_retries: Annotated[int, Effect.PLAN] = _option(
        2, "How many gentler sets of flags to try on a shard that fails, before it is split.", ge=0
    )
    tuning: Annotated[Literal["none", "general", "candidates", "tune"], Effect.PLAN] = _option(
        "none",
        "`general` shows each shard's flags, `candidates` the alternatives too; `tune` searches for the fastest.",
    )
    check: Annotated[bool, Effect.PLAN] = _option(
        True, "Compare each compiled shard with onnxruntime on its worker."
    )
    analysis_sampling_rate: Annotated[int | None, Effect.PLAN] = _option(
        None, "An analysis may spend at least one unit for this many nodes. 0 lifts every cap."
    )
    analysis_allowances: Annotated[
        dict[Literal["reachability", "memory_scheduling", "buffer_assignment"], int], Effect.PLAN
    ] = _option({}, "The cost units that each capped analysis may spend. A negative number lifts its cap.")

    fallback: Annotated[bool, Effect.BUILD] = _option(
        True, "Run what cannot be compiled on onnxruntime. Off, any such node fails the job."
    )
    memory_limit: Annotated[ByteSize | None, Effect.BUILD] = _option(
        None, "Fail a variant whose activations need more than this, such as `512MiB`."
    )
    shard_time_limit: Annotated[float, Effect.BUILD] = _option(
        600, "Seconds for one compile or one check of a shard, or for one export.", gt=0, allow_inf_nan=False
    )
    shard_memory_limit: Annotated[ByteSize | None, Effect.BUILD] = _option(
        None,
        "Memory for each of those, child processes included. Unset, its slot's share.",
    )
    share_weights: Annotated[bool, Effect.BUILD] = _option(
        False, "Workers on other machines may see this job's weights and samples, and so do the whole job."
    )
    trust_code: Annotated[bool, Effect.BUILD] = _option(
        False, "A checkpoint, or a `.pt2` file from the Hub, may run code of its own."
    )
    record_core: Annotated[str | None, Effect.BUILD] = _option(
        None, "A file to which each core record is appended, as a line of JSON."
    )
    dump_pass_ir: Annotated[bool, Effect.BUILD] = _option(
        False, "Write the graph after each pass, the workers' too. Shards are compiled even if cached."
    )
    dump_ir_dir: Annotated[str | None, Effect.BUILD] = _option(
        None, "Where those files go. Unset, `ir/` in the output folder."
    )

    def affecting_plan(self) -> dict[str, Any]:
        names = {name for name, field in type(self).model_fields.items() if Effect.PLAN in field.metadata}
        return self.model_dump(mode="json", include=names)
