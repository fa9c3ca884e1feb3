"""Models on the Hub and in its cache, and files that are no ONNX model."""

import dataclasses
import gzip
import io
import json
import os
import pickle
import zipfile
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import onnx
import onnxruntime
import pytest

import farm
from farm.model.hub import HubFile
from farm.model.skeleton import read_skeleton
from farm.model.source import Source
from farm.model.storage import content_of
from tests.harness.building import parse
from tests.harness.fake_worker import FakeWorker

WEIGHT = np.arange(400, dtype=np.float32)
FIRST, SECOND = "a" * 40, "b" * 40


def small_model(weight=WEIGHT):
    model = parse("g (float[400] x) => (float[400] y) { y = Add(x, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    return model


def snapshot(cache, commit, weight=WEIGHT, shared=()):
    """Lays out onnx/model.onnx and its data as the Hub's client does. `shared` files go to its common store."""
    repository = cache / "models--owner--repo"
    folder = repository / "snapshots" / commit / "onnx"
    folder.mkdir(parents=True)
    onnx.save(small_model(weight), folder / "model.onnx", save_as_external_data=True, location="model.data")
    for number, file in enumerate(sorted(folder.iterdir())):
        name = f"{number:02}{commit}".ljust(64, "0")
        places = [repository / "blobs" / name, *[cache / "blobs" / name[:2] / name] * (file.name in shared)]
        for place in places:
            place.parent.mkdir(parents=True, exist_ok=True)
            file.rename(place)
            file.symlink_to(os.path.relpath(place, file.parent))
            file = place
    return folder


URIS = {
    "hf://o/r": ("model", "o/r", None, ""),
    "hf://models/o/r@refs/pr/3": ("model", "o/r", "refs/pr/3", ""),
    "hf://o/r/f.onnx": ("model", "o/r", None, "f.onnx"),
    "hf://models/o/r/onnx/f.onnx": ("model", "o/r", None, "onnx/f.onnx"),
    "hf://datasets/o/r@v1.0/f": ("dataset", "o/r", "v1.0", "f"),
    "hf://spaces/o/r/a@b/f@2.onnx": ("space", "o/r", None, "a@b/f@2.onnx"),
    "hf://o/r@refs/pr/3/f": ("model", "o/r", "refs/pr/3", "f"),
    "hf://o/r@refs%2Fpr%2F3/d/f": ("model", "o/r", "refs/pr/3", "d/f"),
    "hf://models/o/r@refs/convert/onnx-v1.2/f": ("model", "o/r", "refs/convert/onnx-v1.2", "f"),
    "hf://o/r@feature%2Fx/f g.onnx": ("model", "o/r", "feature/x", "f g.onnx"),
}


@pytest.mark.parametrize("uri", URIS)
def test_a_uri_means_what_it_means_to_the_hub(uri):
    file = HubFile.parse(uri)
    assert dataclasses.astuple(file) == URIS[uri]
    assert HubFile.parse(str(file)) == file
    if hasattr(huggingface_hub, "parse_hf_uri"):
        theirs = huggingface_hub.parse_hf_uri(uri)
        assert (theirs.type, theirs.id, theirs.revision, theirs.path_in_repo) == URIS[uri]


@pytest.mark.parametrize(
    "rest", ["o", "models/o", "o/r@/f", "o/..", "o/r/../f", "../r/f", "o/r//f", "buckets/o/r/f"]
)
def test_a_uri_that_names_no_file_is_refused(rest):
    with pytest.raises(farm.UsageError, match="hf://owner/repo/file"):
        Source.find(f"hf://{rest}")


def test_graph_and_data_come_from_one_commit_which_the_bundle_records(lab, monkeypatch):
    folders = {FIRST: snapshot(lab.folder, FIRST), SECOND: snapshot(lab.folder, SECOND, -WEIGHT)}
    heads = iter([FIRST])

    def download(repository, file, *, repo_type, revision):
        """The branch moves on after the first request."""
        assert (repository, repo_type) == ("owner/repo", "model")
        return str(folders[next(heads, SECOND) if revision == "refs/pr/3" else revision].parent / file)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", lambda _: SimpleNamespace(commit_hash=FIRST))
    uri = "hf://models/owner/repo@refs/pr/3/onnx/model.onnx"
    with FakeWorker().in_place():
        assert farm.build(uri, options={"opt_out": "*"}, output=lab.output, cache=lab.cache).ok
    bundle = lab.output / "model"
    np.testing.assert_array_equal(farm.load(bundle).run(None, {"x": WEIGHT})[0], 2 * WEIGHT)
    assert f"hf://owner/repo@{FIRST}/onnx/model.onnx" in (bundle / "bundle.json").read_text()
    assert farm.verify(bundle).ok


@pytest.mark.parametrize("shared", [(), ("model.data",), ("model.onnx",), ("model.data", "model.onnx")])
@pytest.mark.parametrize("through_links", [False, True])
def test_a_path_into_the_hubs_cache(tmp_path, shared, through_links):
    folder = snapshot(tmp_path / "hub", FIRST, shared=shared)
    if through_links:
        (tmp_path / "mine").mkdir()
        for file in folder.iterdir():
            (tmp_path / "mine" / file.name).symlink_to(file)
        folder = tmp_path / "mine"
    (weight,) = read_skeleton(Source.find(str(folder / "model.onnx"))).weights
    assert content_of(weight) == WEIGHT.tobytes()


def test_a_link_leads_neither_into_the_hubs_cache_nor_out_of_it(tmp_path):
    folder, stranger = snapshot(tmp_path / "hub", FIRST, shared=("model.data",)), tmp_path / "stranger"
    stranger.mkdir()
    (stranger / "model.onnx").write_bytes((folder / "model.onnx").read_bytes())
    (stranger / "model.data").symlink_to((folder / "model.data").resolve())
    (tmp_path / "hub" / "token").write_bytes(bytes(WEIGHT.nbytes))
    (folder / "model.data").unlink()
    (folder / "model.data").symlink_to(tmp_path / "hub" / "token")
    for each in (stranger, folder):
        with pytest.raises(farm.UsageError, match="outside the model's folder"):
            read_skeleton(Source.find(str(each / "model.onnx")))


def as_ort(folder):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(folder / "saved.ort"), 3
    onnxruntime.InferenceSession(small_model().SerializeToString(), options)
    return (folder / "saved.ort").read_bytes()


def as_text(kind):
    def saved(folder):
        onnx.save(small_model(), folder / "saved", format=kind)
        return (folder / "saved").read_bytes()

    return saved


def zipped(name):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr(name, b"content")
    return lambda _: content.getvalue()


def as_safetensors(_):
    header = json.dumps({"w": {"dtype": "F32", "shape": [400], "data_offsets": [0, 1600]}}).encode()
    return len(header).to_bytes(8, "little") + header + WEIGHT.tobytes()


OTHERS = {
    ".ort": (as_ort, "converted from"),
    ".onnxtxt": (as_text("onnxtxt"), "format='onnxtxt'"),
    ".textproto": (as_text("textproto"), "format='textproto'"),
    ".onnxjson": (as_text("json"), "format='json'"),
    ".pt": (zipped("archive/data.pkl"), "PyTorch.*torch.onnx.export"),
    ".pkl": (lambda _: pickle.dumps({}), "pickle.*torch.onnx.export"),
    ".safetensors": (as_safetensors, "give the folder or repository"),
    ".gguf": (lambda _: b"GGUF\3\0\0\0", "GGUF"),
    ".tflite": (lambda _: b"\x1c\0\0\0TFL3", "tf2onnx"),
    ".npz": (zipped("x.npy"), "NumPy"),
    ".gz": (lambda _: gzip.compress(small_model().SerializeToString()), "unpack"),
}


@pytest.mark.filterwarnings("ignore:The onnxtxt format")
@pytest.mark.parametrize("suffix", OTHERS)
def test_another_format_is_named_with_what_to_do(tmp_path, suffix):
    make, advice = OTHERS[suffix]
    for name in (f"model{suffix}", "renamed.onnx"):
        (tmp_path / name).write_bytes(make(tmp_path))
        with pytest.raises(farm.UsageError, match=f"{name}: not an ONNX model in its binary form.*{advice}"):
            farm.plan(tmp_path / name, cache=tmp_path / "cache")


def test_an_onnx_model_may_have_any_suffix(tmp_path):
    (tmp_path / "model.pt").write_bytes(small_model().SerializeToString())
    assert farm.plan(tmp_path / "model.pt", cache=tmp_path / "cache").ok
