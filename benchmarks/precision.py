"""Time beside error, for the farm's precisions and `padding` and for its peers, on pretrained models and real inputs.

python -m benchmarks.precision [minilm e5 bert mpnet reranker vit] --models models --keep build/precision
"""

import argparse
import json
import statistics
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import farm
from benchmarks.latency import Feeds, openvino_request, take_turns
from benchmarks.measure import Samples, seconds_of
from benchmarks.quantised import quantise_dynamically
from benchmarks.workbench import FARM
from farm.verifying.accuracy import output_errors
from farm.verifying.arrays import read_arrays
from farm_runtime.bundle.format import WEIGHTS
from farm_runtime.engines.reference import onnxruntime

MODELS = ("minilm", "e5", "bert", "mpnet", "reranker", "vit")
_MASK = "attention_mask"
_BASELINE = "onnxruntime"
_RATIOS = (
    ("exact", _BASELINE),
    ("int8", _BASELINE),
    ("int8", "quantised file"),
    ("exact, padding", "exact"),
    ("int8, padding", "int8"),
    ("int8, padding", _BASELINE),
    ("auto", "int8"),
    ("auto", "exact"),
)

Run = Callable[[Feeds], Sequence[Any]]


@dataclass(frozen=True)
class Side:
    run: Run
    files: Sequence[Path]
    """Those that hold its weights."""
    timed: Run | None = None
    """If it is made apart for the timed batch's shape."""


def _built(model: Path, samples: Path, folder: Path, cache: Path, *, auto: bool) -> dict[str, Path]:
    """Each bundle by its job's name. All dims are dynamic."""
    folder.mkdir(parents=True, exist_ok=True)
    if not (quantised := folder / "quantised.onnx").exists():
        quantise_dynamically(model, quantised)
    jobs: dict[str, dict[str, Any]] = {name: {"options": {"precision": name}} for name in ("exact", "int8")}
    if _MASK in read_arrays(samples / "timed.npz"):
        jobs |= {f"{name}, padding": job | {"padding": _MASK} for name, job in jobs.items()}
    jobs["quantised file"] = {"model": str(quantised)}
    if auto:
        inputs = [str(path) for path in sorted(samples.glob("tune-*.npz"))]
        jobs["auto"] = {
            "options": {"precision": "auto"},
            "inputs": inputs,
            "expect": {"max_relative_error": 0.015},
        }
    listed = [{"name": name, "model": str(model)} | job for name, job in jobs.items()]
    (folder / "jobs.json").write_text(json.dumps({"jobs": listed}))
    seconds_of([FARM, "build", folder / "jobs.json", "-o", folder / "bundles", "--cache", cache])
    return {name: folder / "bundles" / name for name in jobs}


def _sides(model: Path, quantised: Path, bundles: Mapping[str, Path], timed: Feeds) -> dict[str, Side]:
    files = list(model.parent.glob(f"{model.name}*"))
    sides = {
        _BASELINE: Side(partial(onnxruntime.InferenceSession(model).run, None), files),
        "onnxruntime, quantised file": Side(
            partial(onnxruntime.InferenceSession(quantised).run, None), [quantised]
        ),
    }
    try:
        free, fixed = openvino_request(model, {}), openvino_request(model, timed)
        sides["OpenVINO"] = Side(lambda feeds: free.infer(feeds).to_tuple(), files, fixed.infer)
    except (ImportError, RuntimeError) as error:
        print(f"OpenVINO did not run {model.name}: {str(error)[:300]}", file=sys.stderr)
    return sides | {
        name: Side(partial(farm.load(path).run, None), [path / WEIGHTS]) for name, path in bundles.items()
    }


def _answers(run: Run, batches: Sequence[Feeds]) -> tuple[list[Any], Any]:
    """Each output over all items and real tokens, and each item's embedding: its tokens' mean, or its logits."""
    outputs, embeddings = [], []
    for feeds in batches:
        results, real = run(feeds), feeds.get(_MASK, 0) != 0
        outputs.append([result[real] if result.ndim == 3 else result for result in results])
        embeddings.append(results[0].mean(1, where=real[..., None]) if results[0].ndim == 3 else results[0])
    return [np.concatenate(each) for each in zip(*outputs, strict=True)], np.concatenate(embeddings)


def _errors(actual: tuple[list[Any], Any], expected: tuple[list[Any], Any]) -> list[str]:
    """The first output's, the worst output's, and the worst embedding's cosine, which a lone score lacks."""
    first, worst, embedded = map(output_errors, (actual[0][0], *actual), (expected[0][0], *expected))
    assert first and worst and embedded
    if worst.mismatch:
        return [f"{worst.mismatch} onnxruntime", "", ""]
    cosine = f"{embedded.row_cosine:.4f}" if expected[1].shape[1] > 1 else "-"
    return [f"{first.relative_error:.2%}", f"{worst.relative_error:.2%}", cosine]


def _is_the_same_alone(run: Run, feeds: Feeds) -> bool:
    alone = run({name: array[:1] for name, array in feeds.items()})
    return all(np.array_equal(one, whole[:1]) for one, whole in zip(alone, run(feeds), strict=True))


def _ratio(times: Mapping[str, Samples], side: str, other: str) -> float:
    """Round by round, so that a drifting machine cancels out."""
    return statistics.median(a / b for a, b in zip(times[side].values, times[other].values, strict=True))


def _rows(
    name: str, sides: Mapping[str, Side], times: Mapping[str, Samples], timed: Feeds, batches: Sequence[Feeds]
) -> Iterator[str]:
    answers = {label: _answers(side.run, batches) for label, side in sides.items()}
    shape = " x ".join(map(str, next(iter(timed.values())).shape[: 2 if _MASK in timed else 1]))
    for label, side in sides.items():
        cells = [
            f"{name}, {shape}",
            label if label.startswith((_BASELINE, "OpenVINO")) else f"farm, {label}",
            times[label].shown("ms", 1000),
            f"**{_ratio(times, label, _BASELINE):.2f}**",
            *_errors(answers[label], answers[_BASELINE]),
            ("yes" if _is_the_same_alone(side.run, timed) else "no") if label.startswith("int8") else "",
            f"{sum(path.stat().st_size for path in side.files) / 1e6:.0f} MB",
        ]
        yield f"| {' | '.join(cells)} |"


def _summary(times: Mapping[str, Mapping[str, Samples]]) -> Iterator[str]:
    yield f"\n| Time of the farm's | Over that of | {' | '.join(times)} | Geometric mean |"
    yield f"|{'---|' * (len(times) + 3)}"
    for side, other in _RATIOS:
        if ratios := {name: _ratio(each, side, other) for name, each in times.items() if side in each}:
            cells = " | ".join(f"{ratios[name]:.2f}" if name in ratios else "-" for name in times)
            yield f"| {side} | {other} | {cells} | **{statistics.geometric_mean(ratios.values()):.2f}** |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="MODEL", help=f"of {', '.join(MODELS)}; all by default")
    parser.add_argument("--models", type=Path, default=Path("models"), help="with real inputs in samples/")
    parser.add_argument("--keep", type=Path, default=Path("build/precision"), help="where the builds stay")
    parser.add_argument("--batches", type=int, default=3, help="of test items, on which errors are taken")
    parser.add_argument("--auto", action="store_true", help="also precision=auto, with a budget of 1.5%%")
    parser.add_argument("--build-only", action="store_true", help="so that a later run only measures")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(MODELS):
        parser.error(f"no model {', '.join(unknown)}")
    models, keep = arguments.models.absolute(), arguments.keep.absolute()
    head = (
        "| Model | Side | Time | Ratio | Error | Worst output's | Worst cosine | Same bits alone | Weights |"
    )
    times: dict[str, Mapping[str, Samples]] = {}
    for name in arguments.names or MODELS:
        model, samples = models / f"{name}-dynamo.onnx", models / "samples" / name
        bundles = _built(model, samples, keep / name, keep / "cache", auto=arguments.auto)
        if arguments.build_only:
            continue
        if not times:
            print(f"{head}\n|{'---|' * 9}")
        timed, tests = read_arrays(samples / "timed.npz"), sorted(samples.glob("test-*.npz"))
        sides = _sides(model, keep / name / "quantised.onnx", bundles, timed)
        runners = {label: partial(side.timed or side.run, timed) for label, side in sides.items()}
        for runner in runners.values():
            runner()
        times[name] = take_turns(runners)
        batches = [read_arrays(path) for path in tests[: arguments.batches]]
        print(*_rows(name, sides, times[name], timed, batches), sep="\n", flush=True)
        del sides, runners, runner
    if times:
        print(*_summary(times), sep="\n")


if __name__ == "__main__":
    main()
