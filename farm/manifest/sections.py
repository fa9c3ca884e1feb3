"""The keys of a manifest and their types."""

import contextlib
import math
import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    WithJsonSchema,
)

from farm.manifest.options import Options
from workers.planning.protocol.given import PinValue

FORMAT = 1
DYNAMIC = "dynamic"
ACCURACY_GATES = ("tolerance", "max_relative_error", "min_cosine", "min_row_cosine")
_MAX_SIZE = 2**63 - 1
_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_DEVICE_FLAG = re.compile(
    r"--?iree-(hal-(local-)?target-(device|backends)|"
    r"llvmcpu-target-(cpu|triple)|(cuda|rocm|vulkan)-target\b(?!-))"
)


def listed(value: Any) -> Any:
    """One value may stand for a list of it."""
    value = value.tolist() if hasattr(value, "tolist") else value  # NumPy's scalars cannot be iterated.
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str | Mapping) else [value]


def is_list_option(name: str) -> bool:
    """True of a dict of lists too."""
    field = Options.model_fields.get(name)
    return field is not None and tuple in map(get_origin, (field.annotation, *get_args(field.annotation)))


def _size(value: Any) -> int | None:
    text = str(value).strip().removesuffix(".0") if not isinstance(value, Mapping | list) else ""
    if value is None or text.lower() == DYNAMIC:
        return None
    if text.lower() in ("true", "false"):
        raise ValueError('should be a whole number (an input\'s value goes under "pins")')
    if not re.fullmatch("[0-9]{1,19}", text) or int(text) > _MAX_SIZE:
        raise ValueError(f'should be a whole number from 0 up, or "{DYNAMIC}"')
    return int(text)


def _pin_value(value: Any) -> PinValue | None:
    text = str(value).strip().lower()
    if value is None or text == DYNAMIC:
        return None
    if text in _TRUTHS:
        return _TRUTHS[text]
    if re.fullmatch("[-+]?[0-9]{1,20}", text):
        return int(text)
    with contextlib.suppress(ValueError):
        if math.isfinite(number := float(text)):
            return number
    raise ValueError(f'should be true, false, a number or "{DYNAMIC}"')


def _size_or_name(value: Any) -> int | str:
    if isinstance(value, str) and value.isidentifier() and value.lower() != DYNAMIC:
        return value
    if not isinstance(value, str | int) or not re.fullmatch("[0-9]{1,18}", str(value)):
        raise ValueError('should be a whole number from 0 up, or a name for the dim such as "batch"')
    return int(value)


def _from_percent(value: Any) -> Any:
    with contextlib.suppress(ValueError):
        if isinstance(value, str) and value.rstrip().endswith("%"):
            return float(value.rstrip().removesuffix("%").strip() + "e-2")
    return value


def _with_lists(options: Any) -> Any:
    if not isinstance(options, Mapping):
        return options

    def as_list(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: listed(each) for key, each in value.items()}
        return [] if value is None else listed(value)

    return {name: as_list(value) if is_list_option(name) else value for name, value in options.items()}


def _without_device_flags(options: Options) -> Options:
    # The target's record of the CPU would be wrong, and "host" would mean each worker's own.
    for flag in options.compiler_flags:
        if _DEVICE_FLAG.match(flag):
            raise ValueError(f'may not choose the device, as "{flag}" does; define it under "custom_targets"')
    return options


T = TypeVar("T")
OneOrMore = Annotated[list[T], Field(min_length=1), BeforeValidator(listed)]
_WHOLE = {"type": "integer", "minimum": 0}
Size = Annotated[
    int | None, PlainValidator(_size), WithJsonSchema({"anyOf": [_WHOLE, {"enum": [DYNAMIC, None]}]})
]
SizeOrName = Annotated[
    int | str, PlainValidator(_size_or_name), WithJsonSchema({"anyOf": [_WHOLE, {"type": "string"}]})
]
Pinned = Annotated[
    PinValue | None,
    PlainValidator(_pin_value),
    WithJsonSchema({"anyOf": [{"type": "boolean"}, {"type": "number"}, {"enum": [DYNAMIC, None]}]}),
]
Share = Annotated[
    float,
    Field(ge=0),
    BeforeValidator(_from_percent),
    WithJsonSchema({"anyOf": [{"type": "number", "minimum": 0}, {"type": "string", "pattern": "%$"}]}),
]
Dims = dict[str, OneOrMore[Size]]
Pins = dict[str, OneOrMore[Pinned]]
LenientOptions = Annotated[Options, BeforeValidator(_with_lists), AfterValidator(_without_device_flags)]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


class Combination(Section):
    """Sizes by dim name, and the values of inputs under `pins`."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: Dims = Field(init=False)

    pins: Pins = {}

    @property
    def dims(self) -> Dims:
        return self.__pydantic_extra__


Names = Annotated[list[str], BeforeValidator(listed)]


class Expect(Section):
    """Gates that each variant must pass before the job's bundle replaces the earlier one."""

    model_config = ConfigDict(allow_inf_nan=False)

    max_fallback_nodes: int | None = Field(default=None, ge=0, description="The most nodes on onnxruntime.")
    allowed_fallback_ops: Names | None = Field(
        default=None, description="The only ops that may be among them."
    )
    max_latency_ms: float | None = Field(default=None, gt=0, description="The longest median time of a call.")
    max_latency_ratio: float | None = Field(default=None, gt=0, description="The same, over onnxruntime's.")
    threads: int | None = Field(default=None, ge=1, description="The threads with which both are timed.")
    tolerance: float | None = Field(
        default=None, ge=0, description="As both rtol and atol of numpy.allclose."
    )
    max_relative_error: Share | None = Field(
        default=None, description="The error's root mean square over the right output's, as 0.02 or 2%."
    )
    min_cosine: float | None = Field(default=None, ge=-1, le=1, description="The least cosine similarity.")
    min_row_cosine: float | None = Field(
        default=None, ge=-1, le=1, description="The same, for each item of the batch."
    )
    reference: str | None = Field(
        default=None, min_length=1, description="The model to compare with, if not the source."
    )
    outputs: OneOrMore[str] | None = Field(default=None, description="The outputs to compare, if not all.")

    @property
    def accuracy_gates(self) -> list[str]:
        return [name for name in ACCURACY_GATES if getattr(self, name) is not None]

    @property
    def latency_gates(self) -> list[str]:
        return [name for name in ("max_latency_ms", "max_latency_ratio") if getattr(self, name) is not None]


class Settings(Section):
    """What a job may say, and `defaults` may say for all."""

    model: str = Field(
        default="", description="An ONNX file, relative to the manifest, a URL, or hf://owner/repo/file."
    )
    dims: Dims = Field(default={}, description="Sizes by dim name. Lists multiply into variants.")
    pins: Pins = Field(default={}, description="Values by input name. Lists multiply into variants.")
    variants: OneOrMore[Combination] = Field(
        default_factory=lambda: [Combination()],
        description="Exact combinations, each laid over `dims` and `pins`.",
    )
    shapes: dict[str, Annotated[list[SizeOrName], BeforeValidator(listed)]] = Field(
        default={}, description="New dims, as sizes or names, by input name."
    )
    targets: OneOrMore[str] = Field(
        default=["host"], description="Names from `farm targets` or `custom_targets`."
    )
    options: LenientOptions | None = None
    inputs: Names = Field(default=[], description="Sample inputs, as .npz files or their URLs.")
    padding: Annotated[str, AfterValidator(str.strip)] = Field(
        default="none", description="The input whose zeros mark padding, which then costs no time."
    )
    expect: Expect | None = None


class JobSection(Settings):
    """One model, with the dims and targets to build it for."""

    name: str = Field(default="", description="The bundle's folder. Unset, the stem of the model's file.")


class Manifest(Section):
    """The jobs of a compile-farm build."""

    format: Literal[1] = Field(default=1, description="The version of this format.")
    jobs: OneOrMore[JobSection] = []
    defaults: Settings | None = None
    options: LenientOptions | None = None
    custom_targets: dict[str, OneOrMore[str]] = Field(
        default={}, description="IREE's flags, by a name of your own."
    )


def is_ignored_key(key: str) -> bool:
    """At the top level: an editor's pointer to the schema, or a place to keep anchors."""
    return key == "$schema" or key.startswith("x-")


def manifest_schema() -> dict[str, Any]:
    """A JSON Schema for editors."""
    schema: dict[str, Any] = _allowing_single_values(Manifest.model_json_schema())
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **schema,
        "required": ["jobs"],
        "patternProperties": {r"^(x-|\$schema$)": {}},
    }


def _allowing_single_values(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_allowing_single_values(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    schema = {key: _allowing_single_values(value) for key, value in schema.items()}
    if schema.get("type") != "array":
        return schema
    notes = {key: schema.pop(key) for key in ("title", "description", "default") if key in schema}
    return {**notes, "anyOf": [schema, schema["items"]]}
