"""The forms in which a checkpoint comes back from training.

`save_pretrained` writes a config with other keys than an earlier release did, and may rename tensors or drop some.
The trainer may save the tokenizer too, or copy it, or leave it out. The graph is the same for all of these.
"""

import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import transformers

from farm.checkpoints.checkpoint import MODULES, PROCESSORS, TOKENIZER, Checkpoint
from farm.checkpoints.pytorch.examples import Inputs, dynamic_dims, examples_for
from farm.checkpoints.pytorch.network import Network
from farm.model.source import Source


def forms_of(
    network: Network, decoy: Checkpoint, examples: Sequence[Inputs], scratch: Path, trust_code: bool
) -> Iterator[list[Checkpoint]]:
    """Those of one list have the same tensors."""
    # What was made up is saved too, and gives more outputs.
    if network.left_out or decoy.own_code or decoy.modules != decoy.pooling:
        return
    network.model.save_pretrained(saved := scratch / "model")
    for folder in {each.folder for each in decoy.pooling if (network.folder / each.folder).is_dir()}:
        shutil.copytree(network.folder / folder, saved / folder)
    processors = [network.folder, scratch / "processor", scratch / "none"]
    if TOKENIZER in decoy.source.files or set(PROCESSORS) & set(decoy.source.files):
        transformers.AutoProcessor.from_pretrained(network.folder).save_pretrained(processors[1])
    for model in (network.folder, saved):
        forms = [
            _joined(model, each, network.folder / MODULES, scratch / f"{model.name}-{each.name}")
            for each in processors
        ]
        yield [
            form
            for form in forms
            if _ends(examples_for(network, form, trust_code=trust_code)) == _ends(examples)
        ]


def _ends(examples: Sequence[Inputs]) -> object:
    return dynamic_dims(examples), [(name, each.shape, each.dtype) for name, each in examples[0].items()]


def _joined(model: Path, processor: Path, modules: Path, folder: Path) -> Checkpoint:
    def is_models(file: Path) -> bool:
        return file.name == "config.json" or ".safetensors" in file.name or file.is_dir()

    folder.mkdir()
    files = [
        *filter(is_models, model.iterdir()),
        *(each for each in processor.glob("*") if not is_models(each)),
    ]
    for file in {each.name: each for each in (*files, modules) if each.exists()}.values():
        (folder / file.name).symlink_to(file)
    return Checkpoint(Source.find(str(folder)))
