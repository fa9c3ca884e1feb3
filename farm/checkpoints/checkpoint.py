"""A checkpoint's settings and tensors, as far as they can be read without torch."""

import hashlib
import json
import posixpath
import re
from functools import cached_property
from pathlib import Path
from typing import Any

from farm.checkpoints.sentences import SentenceModule, module_of
from farm.checkpoints.tensor_files import SavedTensor, tensors_in
from farm.model.hub import CONFIG
from farm.model.source import Source
from farm_runtime.errors import UsageError

WEIGHTS, SHARD_INDEX = "model.safetensors", "model.safetensors.index.json"
TOKENIZER, MODULES = "tokenizer_config.json", "modules.json"
PROCESSORS = ("preprocessor_config.json", "processor_config.json")
_LONGEST_JSON = 64 << 20
_UNUSED_IN_INFERENCE = re.compile(
    r"_name_or_path|transformers_version|(torch_)?dtype|label2id|finetuning_task|problem_type|task_specific_params"
    r"|gradient_checkpointing|initializer_range|sentence_transformers|sbert_\w+|(\w+_)?(dropout(_prob)?|pdrop|layerdrop)"
)
_NAMES_CODE_OR_FILES = re.compile(r"_?(attn|experts)_implementation\w*|transformers_weights")
"""With these, transformers would fetch a kernel from the Hub, or read a file that is no safetensors file."""


class Checkpoint:
    def __init__(self, source: Source) -> None:
        self.source, self.name = source, source.name
        if "adapter_config.json" in source.files:
            raise UsageError(f"{self.name}: it holds an adapter; save PEFT's `merge_and_unload()` of it")

    @cached_property
    def config(self) -> dict[str, Any]:
        return _without(_NAMES_CODE_OR_FILES, self.settings(CONFIG))  # type: ignore[no-any-return]

    @cached_property
    def modules(self) -> list[SentenceModule]:
        """What sentence-transformers runs after the model."""
        try:
            listed = self._json(MODULES) if MODULES in self.source.files else []
            places = [(each["type"].rpartition(".")[2], str(each["path"])) for each in listed[1:]]
            return [
                module_of(kind, folder, self.settings(f"{folder}/{CONFIG}"), is_first=not number)
                for number, (kind, folder) in enumerate(places)
            ]
        except (TypeError, KeyError, AttributeError):
            raise UsageError(f"{self.name}: its {MODULES} is no list of modules with configs") from None

    @property
    def pooling(self) -> list[SentenceModule]:
        """Those modules, if they can all be exported."""
        return self.modules if all(each.is_known for each in self.modules) else []

    @cached_property
    def tensors(self) -> dict[str, SavedTensor]:
        """The names of a module's tensors begin with its folder."""
        return {
            posixpath.join(posixpath.dirname(file), name): tensor
            for file in self.tensor_files
            for name, tensor in tensors_in(self.source.data_file(file)).items()
        }

    @cached_property
    def tensor_files(self) -> list[str]:
        files = self.source.files
        if WEIGHTS in files or SHARD_INDEX not in files:
            own = [WEIGHTS]
        elif isinstance(places := self.settings(SHARD_INDEX).get("weight_map"), dict):
            own = sorted(set(map(str, places.values())))
        else:
            raise UsageError(f'{self.name}: its {SHARD_INDEX} has no "weight_map"')
        wanted = own + [f"{each.folder}/{WEIGHTS}" for each in self.pooling if each.kind == "Dense"]
        for file in wanted:
            if file not in files or not file.endswith(".safetensors"):
                raise UsageError(
                    f"{self.name}: it has no safetensors file {file}. Pickled weights, such as pytorch_model.bin,"
                    " can run code and are never read; load them yourself and call `save_pretrained`, or name"
                    " an .onnx file"
                )
        return wanted

    @property
    def own_code(self) -> list[str]:
        """The classes that it asks transformers to take from a repository."""
        listed = self.config.get("auto_map")
        return list(map(str, listed.values())) if isinstance(listed, dict) else []

    @cached_property
    def identity(self) -> str:
        """A digest of all that decides its graph. A fine-tune has the same, however it stores its floats."""
        config = _without(_UNUSED_IN_INFERENCE, self.config)
        config["id2label"] = len(labels) if isinstance(labels := config.get("id2label"), dict) else None
        tokenizer, files = self.settings(TOKENIZER), self.source.files
        facts = [
            config,
            {name: (tensor.kind, tensor.shape) for name, tensor in self.tensors.items()},
            [TOKENIZER in files, tokenizer.get("tokenizer_class"), tokenizer.get("model_input_names")],
            list(map(self.settings, PROCESSORS)),
            self.modules,
            {file: self._content(file).hex() for file in files if file.endswith(".py") and self.own_code},
        ]
        return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()

    def settings(self, file: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        if not isinstance(found := self._json(file) if file in self.source.files else {}, dict):
            raise UsageError(f"{self.name}: its {file} is no JSON object")
        return found

    def lay_out(self, folder: Path, *, with_tensors: bool = True) -> None:
        """Makes a folder of just the files that the exporter may see."""
        for file in self.source.files:
            if file.endswith(".safetensors") and not (with_tensors and file in self.tensor_files):
                continue
            (path := folder / file).parent.mkdir(parents=True, exist_ok=True)
            if file == CONFIG:
                path.write_text(json.dumps(_in_float32(self.config)))
            elif file.endswith(("config.json", SHARD_INDEX)):  # transformers refuses a byte order mark.
                path.write_text(json.dumps(self.settings(file)))
            else:
                path.symlink_to(self.source.data_file(file).absolute())

    def _content(self, file: str) -> bytes:
        if (path := self.source.data_file(file)).stat().st_size > _LONGEST_JSON:
            raise UsageError(f"{self.name}: its {file} is longer than 64 MiB")
        return path.read_bytes()

    def _json(self, file: str) -> Any:
        try:
            return json.loads(self._content(file))
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{self.name}: its {file} is not valid JSON: {error}") from None


def _without(unwanted: re.Pattern[str], settings: Any) -> Any:
    """The configs of a model's parts lie within its own."""
    if not isinstance(settings, dict):
        return settings
    return {key: _without(unwanted, each) for key, each in settings.items() if not unwanted.fullmatch(key)}


def _in_float32(config: dict[str, Any]) -> dict[str, Any]:
    """The builder of decoders loads a model in its config's type, and would compute with its weights in that."""
    return {
        key: _in_float32(each) if isinstance(each, dict) else each
        for key, each in config.items()
        if key != "torch_dtype"
    } | ({"dtype": "float32"} if "model_type" in config else {})
