"""How fast a decoder from onnxruntime-genai's builder generates, beside that library and beside onnxruntime.

python -m benchmarks.generation models/smollm2-int4 build/smollm2
"""

import argparse
import importlib
import json
import multiprocessing
import os
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

import farm_runtime
from benchmarks.measure import Samples
from examples.generate import Decoder, InPlaceDecoder, window_of
from farm_runtime.engines.cores import usable_cores

Generate = Callable[[Sequence[int]], Iterator[int]]
_SPINNING_SECONDS = 0.2
"""A peer's threads go on spinning after a call, at the cost of whatever runs next."""


@dataclass(frozen=True)
class Model:
    export: Path
    bundle: Path
    tokens: int
    """How many each round makes."""

    def decoder(self, kind: type[Decoder], session: Any, room: int) -> Decoder:
        return kind(session, self.settings["decoder"]["head_size"], room, window_of(self.settings))

    @cached_property
    def settings(self) -> Any:
        return json.loads((self.export / "genai_config.json").read_bytes())["model"]


@dataclass(frozen=True)
class Round:
    prefill: float
    decoding: float
    """Both in tokens a second."""
    tokens: tuple[int, ...]
    peak_bytes: int


def _in_place(model: Model) -> Generate:
    session = farm_runtime.load(model.bundle)
    return lambda prompt: model.decoder(InPlaceDecoder, session, len(prompt) + model.tokens).greedy(prompt)


def _plain(model: Model, *, is_ours: bool) -> Generate:
    open_session = farm_runtime.load if is_ours else importlib.import_module("onnxruntime").InferenceSession
    session = open_session(model.bundle if is_ours else model.export / "model.onnx")
    return lambda prompt: model.decoder(Decoder, session, 0).greedy(prompt)


def _genai(model: Model, *, on_all_cores: bool) -> Generate:
    genai = importlib.import_module("onnxruntime_genai")
    config = genai.Config(str(model.export))
    if on_all_cores:
        options = {"intra_op_num_threads": usable_cores()}
        config.overlay(json.dumps({"model": {"decoder": {"session_options": options}}}))
    loaded = genai.Model(config)

    def generate(prompt: Sequence[int]) -> Iterator[int]:
        settings = genai.GeneratorParams(loaded)
        # It cuts a sliding cache to this length, which onnxruntime refuses if that is less than the window.
        length = max(len(prompt) + model.tokens, 2 * window_of(model.settings))
        settings.set_search_options(max_length=length, do_sample=False)
        generator = genai.Generator(loaded, settings)
        generator.append_tokens(np.array(prompt, np.int32))
        while not generator.is_done():
            generator.generate_next_token()
            yield int(generator.get_next_tokens()[0])

    return generate


SIDES: dict[str, Callable[[Model], Generate]] = {
    "farm, `io_binding`": _in_place,
    "onnxruntime-genai": partial(_genai, on_all_cores=False),
    "onnxruntime-genai, on all cores": partial(_genai, on_all_cores=True),
    "farm, `run`": partial(_plain, is_ours=True),
    "onnxruntime, `run`": partial(_plain, is_ours=False),
}
"""Each peer is compared with the farm's side above it."""


def _serve(side: str, model: Model, prompt: Sequence[int], requests: Connection) -> None:
    """Each side has a process, so that its peak memory is its own."""
    generate = SIDES[side](model)
    while requests.recv():
        start = time.perf_counter()
        tokens = generate(prompt)
        first, middle = next(tokens), time.perf_counter()
        rest, end = list(islice(tokens, model.tokens - 1)), time.perf_counter()
        del tokens
        peak = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
        requests.send(
            Round(len(prompt) / (middle - start), len(rest) / (end - middle), (first, *rest), int(peak) << 10)
        )


def _take_turns(model: Model, prompt: Sequence[int], count: int) -> dict[str, list[Round]]:
    """The first round loads and warms up, and is not counted."""
    context, order = multiprocessing.get_context("spawn"), random.Random(0)
    pipes, rounds = {side: context.Pipe() for side in SIDES}, dict[str, list[Round]]()
    processes = [
        context.Process(target=_serve, args=(side, model, prompt, pipes[side][1]), daemon=True)
        for side in SIDES
    ]
    for process, (_, theirs) in zip(processes, pipes.values(), strict=True):
        process.start()
        theirs.close()
    for _ in range(count + 1):
        for side in order.sample(list(SIDES), len(SIDES)):
            time.sleep(_SPINNING_SECONDS)
            pipes[side][0].send(True)
            rounds.setdefault(side, []).append(pipes[side][0].recv())
    for process, (ours, _) in zip(processes, pipes.values(), strict=True):
        ours.send(False)
        process.join()
    return {side: rounds[side][1:] for side in SIDES}


def _rows(length: int, rounds: dict[str, list[Round]]) -> Iterator[str]:
    ours, *_, reference = rounds.values()
    for side, own in rounds.items():
        ours, cells = own if side.startswith("farm") else ours, []
        for phase in ("prefill", "decoding"):
            ratio = statistics.median(
                getattr(a, phase) / getattr(b, phase) for a, b in zip(ours, own, strict=True)
            )
            speeds = Samples(tuple(getattr(each, phase) for each in own))
            cells.append(speeds.shown("/s") + ("" if own is ours else f", **{ratio:.2f}x**"))
        same = sum(a == b for a, b in zip(own[-1].tokens, reference[-1].tokens, strict=False))
        cells += [f"{own[-1].peak_bytes / 1e6:.0f} MB", f"{same} of {len(reference[-1].tokens)}"]
        yield f"| {length:,} | {side} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export", type=Path, help="the builder's folder")
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--prompts", type=int, nargs="+", default=(32, 1024), help="their lengths")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=30, help="how many each round makes")
    arguments = parser.parse_args()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    model = Model(arguments.export, arguments.bundle, arguments.tokens)
    text = random.Random(0).choices(range(model.settings["vocab_size"]), k=max(arguments.prompts))
    print(f"| Prompt | Side | Prefill | Decoding | Peak memory | Tokens like onnxruntime's |\n|{'---|' * 6}")
    for length in arguments.prompts:
        print(*_rows(length, _take_turns(model, text[:length], arguments.rounds)), sep="\n", flush=True)


if __name__ == "__main__":
    main()
