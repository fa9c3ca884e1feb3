"""Manifests in YAML and JSON, changed as trees and as text."""

import json
from unittest import mock

import yaml

from farm.manifest import read_jobs
from farm.manifest.options import Options
from farm.manifest.sections import JobSection, Manifest
from farm.targets import resolve_target
from tests.readers.mutation import changed_bytes, changed_tree
from workers import backend

_SOUND = b"""\
format: 1
x-edge: &edge
  targets: [phone, x86-64]
  options: {data_tiling: false, memory_limit: 512MiB, shard_time_limit: 1.5, fuel: ~}
custom_targets:
  phone: [--iree-hal-target-device=local, --iree-llvmcpu-target-cpu=cortex-a53]
options:
  scopes: {encoder: [/encoder/*]}
  analysis_allowances: {reachability: -1}
defaults:
  model: model.onnx
  dims: {batch: [1, 8], past: dynamic}
jobs:
  - name: first
    inputs: sample.npz
    shapes: {image: [batch, 3, "224"]}
    options: {force: [Add], compiler_flags: [--iree-opt-level=O2], dump_ir_dir: ~/ir, tuning: tune}
  - {model: "hf://owner/repo@refs/pr/3/onnx/other.onnx", <<: *edge}
  - name: third
    options: {compiler: ./iree-compile, record_core: cores.jsonl, shard_memory_limit: 1GB}
    variants:
      - {tokens: [64, 256], past: 0}
      - {tokens: 1}
"""
_WORDS = [
    *(*Options.model_fields, *JobSection.model_fields, *Manifest.model_fields),
    *(
        "dynamic",
        "host",
        "cuda-sm_80",
        "1e400GB",
        "9" * 30 + "PiB",
        "inf",
        "<<",
        "@",
        "%2F",
        "models/",
        "true",
    ),
]
_TOKENS = [
    *(
        b"&a ",
        b"*a",
        b"*edge",
        b"<<: ",
        b"? ",
        b"- ",
        b": ",
        b"[",
        b"]",
        b"{",
        b"}",
        b"'",
        b'"',
        b"\t",
        b"\r",
        b"\n",
    ),
    *(
        b"\n---\n",
        b"\n...\n",
        b"%YAML 1.1\n",
        b"%TAG ! x\n",
        b"!!binary ",
        b"!!python/name:os.getcwd ",
        b"!%ff ",
    ),
    *(
        b"|\n ",
        b">-\n ",
        b"#",
        b"\xef\xbb\xbf",
        b"\xff\xfe",
        b"\\ud83d",
        b"\\ud83d\\ude00",
        b"\\0",
        b"\\U00110000",
    ),
]


class Manifests:
    """An input is a suffix and the file's content."""

    def __init__(self, folder):
        self._folder, self._tree = folder, yaml.safe_load(_SOUND)
        self._baseline = resolve_target("x86-64")
        for name in ("model.onnx", "sample.npz"):
            (folder / name).touch()

    def sound_inputs(self):
        return [(".yaml", _SOUND), (".json", json.dumps(self._tree).encode())]

    def mutant(self, chance):
        if chance.random() < 0.4:
            suffix, content = chance.choice(self.sound_inputs())
            return suffix, changed_bytes(chance, content, _TOKENS)
        tree = changed_tree(chance, self._tree, _WORDS)
        if chance.random() < 0.7:
            return ".json", json.dumps(tree).encode()
        return ".yaml", yaml.dump(tree, Dumper=yaml.CSafeDumper, allow_unicode=True).encode()

    def read(self, given):
        suffix, content = given
        path = self._folder / f"jobs{suffix}"
        path.write_bytes(content)
        # Only the compiler can judge a target's flags, and it must not be run with random ones.
        stand_in = dict.fromkeys(("custom_target", "cpu_target", "gpu_target"), lambda *_: self._baseline)
        with mock.patch.multiple(backend, **stand_in):
            jobs = read_jobs(path).jobs
        for job in jobs:
            json.dumps(job.options.affecting_plan())
        return bool(jobs)
