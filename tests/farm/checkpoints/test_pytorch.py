"""Checkpoints through the real exporters. `make test-checkpoints` runs these."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

import farm
from tests.harness.building import command

pytestmark = pytest.mark.slow
torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
from tests.farm.checkpoints import tiny  # noqa: E402

TEXTS = [
    "How many people live in Berlin?",
    "Berlin has about 3.7 million people, more than any other German city.",
]
IDS = {"input_ids": np.arange(5, 19).reshape(2, 7), "attention_mask": np.tri(2, 7, 4, np.int64)}
WITHOUT_TORCH = "import sys; from farm.cli import main; sys.modules['torch'] = None; main()"


def whole(built):
    assert not built.variant.fallbacks
    assert {shard.check for shard in built.variant.shards} == {"passed"}
    return built.report.jobs[0].export


def assert_agrees(bundle, model, feeds):
    session = farm.load(bundle)
    with torch.no_grad():
        right = model(**{name: torch.from_numpy(each) for name, each in feeds.items()})
    found = dict(zip((port.name for port in session.get_outputs()), session.run(None, feeds), strict=True))
    assert list(found)[: len(right)] == list(right)
    for name, each in right.items():
        np.testing.assert_allclose(found[name], each, atol=1e-4 * float(each.abs().max()))
    return found


def without_torch(*arguments):
    ran = subprocess.run(
        [sys.executable, "-c", WITHOUT_TORCH, *map(str, arguments)], capture_output=True, text=True
    )
    assert ran.returncode == 0, ran.stderr
    return ran.stdout


def saved(model, folder, **how):
    model.save_pretrained(folder, **how)
    return folder


@pytest.mark.parametrize("architecture", tiny.SETTINGS)
def test_an_architecture_is_traced_and_builds_whole(lab, architecture):
    built = lab.build(saved(tiny.trained(tiny.new_model(architecture)), lab.folder / "model"), verify=True)
    assert whole(built).is_traced
    assert bool(built.warnings) == (architecture == "GPT2LMHeadModel")


def test_a_new_model_s_equal_tensors_become_unequal_in_its_fine_tune(lab):
    model = tiny.new_model("BertForSequenceClassification")
    whole(lab.build(saved(model, lab.folder / "base")))
    tuned = saved(tiny.trained(model).bfloat16(), lab.folder / "tuned", max_shard_size="20KB")
    assert "no export" in without_torch("build", tuned, "-o", lab.output, "--cache", lab.cache)
    assert_agrees(lab.output / "tuned", model.float(), IDS | {"token_type_ids": IDS["input_ids"] % 2})
    without_torch("verify", lab.output / "tuned")
    without_torch("bench", lab.output / "tuned", "--dim", "batch_size=1", "--dim", "sequence_length=8")


def test_sentence_modules_follow_the_model(lab):
    model, dense = (
        tiny.trained(tiny.new_model("T5EncoderModel")),
        torch.nn.Linear(64, 8).requires_grad_(False),
    )
    tiny.add_sentence_modules(
        saved(model, lab.folder / "model"), {"pooling_mode": ["lasttoken", "max"]}, dense
    )
    found = assert_agrees(lab.build(lab.folder / "model").bundle, model, IDS)
    real = [
        tokens[mask == 1]
        for tokens, mask in zip(found["last_hidden_state"], IDS["attention_mask"], strict=True)
    ]
    pooled = torch.tensor(np.array([np.concatenate([each[-1], each.max(0)]) for each in real]))
    right = torch.nn.functional.normalize(dense(pooled).tanh())
    np.testing.assert_allclose(found["sentence_embedding"], right, atol=1e-5)


def test_no_output_comes_from_weights_that_the_checkpoint_lacks(lab):
    folder = saved(tiny.new_model("RobertaForMaskedLM"), lab.folder / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"architectures": ["RobertaModel"]}))
    built = lab.build(folder)
    assert [port.name for port in farm.load(built.bundle).get_outputs()] == ["last_hidden_state"]
    assert "pooler_output is left out" in built.warnings[0]
    (folder / "config.json").write_text(
        json.dumps(config | {"architectures": ["RobertaForTokenClassification"]})
    )
    with pytest.raises(farm.UsageError, match="has no tensor classifier"):
        lab.build(folder)


def test_computed_weights_are_exported_each_time_and_stay_out_of_the_cache(lab):
    folder = saved(tiny.trained(tiny.new_model("Qwen2ForCausalLM")), lab.folder / "model")
    export = whole(built := lab.build(folder, decoder_weights="int4"))
    assert not export.is_traced
    assert 1e-3 < export.relative_error < 0.5
    assert not any(b"\xa6export" in entry.read_bytes()[:200] for entry in lab.cache.glob("entries/*/*"))
    assert lab.build(folder, decoder_weights="int4").report.jobs[0].unchanged
    assert farm.verify(built.bundle).ok


OWN_CODE = """
import pathlib, transformers
pathlib.Path({mark!r}).touch()
class OwnConfig(transformers.BertConfig):
    model_type = "own"
class OwnModel(transformers.BertModel):
    config_class = OwnConfig
"""


def test_a_checkpoint_s_own_code_runs_only_if_it_is_trusted(lab):
    folder, mark = saved(tiny.new_model("BertModel"), lab.folder / "model"), lab.folder / "it-ran"
    (folder / "own.py").write_text(OWN_CODE.format(mark=str(mark)))
    config = json.loads((folder / "config.json").read_text()) | {
        "model_type": "own",
        "architectures": ["OwnModel"],
    }
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(farm.UsageError, match=r'does not know the architecture "own"; upgrade transformers'):
        lab.build(folder)
    config["auto_map"] = {"AutoConfig": "own.OwnConfig", "AutoModel": "own.OwnModel"}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(farm.UsageError, match="trust_code=true"):
        lab.build(folder)
    assert not mark.exists()
    assert whole(lab.build(folder, trust_code=True)).is_traced
    assert mark.exists()


@pytest.mark.parametrize("limit", ["shard_time_limit=1", "shard_memory_limit=50MB"])
def test_an_export_keeps_a_task_s_limits(lab, limit):
    folder = saved(tiny.new_model("BertModel"), lab.folder / "model")
    ran = command("build", folder, "-o", lab.output, "--cache", lab.cache, "--set", limit)
    assert ran.returncode == 1
    assert f"({limit.partition('=')[0]})" in ran.stdout + ran.stderr


def test_a_worker_that_may_see_the_weights_exports_them(lab):
    for name in ("a", "b"):
        saved(tiny.trained(tiny.new_model("Qwen2ForCausalLM")), lab.folder / name)
    (manifest := lab.folder / "farm.yaml").write_text("jobs: [{model: a}, {model: b}]")
    places = {"output": lab.output, "cache": lab.cache, "address": lab.address}
    report = farm.build(manifest, options={"share_weights": True}, verify=True, **places)
    assert report.ok
    assert [record.task for record in report.core_usage.records].count("export") == 1


def texts(repository):
    return transformers.AutoTokenizer.from_pretrained(repository)(TEXTS, padding=True, return_tensors="np")


def pictures(repository):
    noise = list(np.random.default_rng(0).integers(256, size=(2, 100, 120, 3), dtype=np.uint8))
    return transformers.AutoImageProcessor.from_pretrained(repository)(noise, return_tensors="np")


def sounds(repository):
    tone = np.sin(np.arange(24_000) ** 1.3 / 200)
    return transformers.AutoFeatureExtractor.from_pretrained(repository)(
        tone, sampling_rate=16_000, return_tensors="np"
    )


ON_THE_HUB = {
    "cross-encoder/ms-marco-MiniLM-L6-v2": ("AutoModelForSequenceClassification", texts),
    "sentence-transformers/all-mpnet-base-v2": ("AutoModel", texts),
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": (
        "AutoModelForSequenceClassification",
        texts,
    ),
    "google/vit-base-patch16-224": ("AutoModelForImageClassification", pictures),
    "facebook/wav2vec2-base-960h": ("AutoModelForCTC", sounds),
}


def from_the_hub(lab, repository):
    ran = command(
        "build", f"hf://{repository}", cwd=lab.folder, env=os.environ | {"FARM_CACHE": str(lab.cache)}
    )
    assert ran.returncode == 0, ran.stderr
    (job,) = json.loads((lab.folder / "build/report.json").read_text())["jobs"]
    (variant,) = job["variants"]
    assert not variant["fallbacks"]
    assert {shard["check"] for shard in variant["shards"]} == {"passed"}
    return lab.folder / "build" / repository.partition("/")[2]


@pytest.mark.parametrize("repository", ON_THE_HUB)
def test_an_encoder_and_then_its_fine_tune_agree_with_pytorch(lab, repository):
    loader, make_feeds = ON_THE_HUB[repository]
    model, feeds = getattr(transformers, loader).from_pretrained(repository), dict(make_feeds(repository))
    found = assert_agrees(from_the_hub(lab, repository), model, feeds)
    if repository.startswith("sentence-transformers/"):
        sums = (found["last_hidden_state"] * feeds["attention_mask"][..., None]).sum(1)
        np.testing.assert_allclose(
            found["sentence_embedding"], sums / np.linalg.norm(sums, axis=1)[:, None], atol=1e-5
        )
        return
    for weight in model.parameters():
        weight.data *= 1 + 0.02 * torch.randn_like(weight)
    tuned = saved(model, lab.folder / "tuned")
    transformers.AutoProcessor.from_pretrained(repository).save_pretrained(tuned)
    assert "0 shards compiled" in without_torch("build", tuned, "-o", lab.output, "--cache", lab.cache)
    assert_agrees(lab.output / "tuned", model, feeds)


def test_a_decoder_chats_as_it_does_in_pytorch(lab):
    repository, question = "HuggingFaceTB/SmolLM2-135M-Instruct", "What is the capital of France?"
    chat = [sys.executable, "examples/generate.py", from_the_hub(lab, repository), question, "--tokens", "20"]
    said = subprocess.run(chat, capture_output=True, text=True, check=True).stdout
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(repository, dtype=torch.float32)
    tokens = model.generate(**prompt, max_new_tokens=20, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    assert "Paris" in said
    assert tokenizer.decode(tokens, skip_special_tokens=True) in said
