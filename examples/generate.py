"""A chat with a decoder, from one bundle: it reads each question at once, and answers a token at a time.

`make chat` exports SmolLM2 with 4-bit weights, builds it, and runs this:

python examples/generate.py build/SmolLM2-135M-Instruct "Why is the sky blue?" "And at sunset?"
"""

import argparse
import contextlib
import json
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

import farm_runtime

_SLACK = 64
"""A sliding cache with this much more room than its window moves its tokens only once in so many steps."""


def present_of(past: str) -> str:
    return re.sub(r"^past\w*", "present", past)


class Decoder:
    """Feeds back the caches and states that each call returns. `session` is a bundle's, or onnxruntime's."""

    def __init__(self, session: Any, head_size: int, room: int = 0, window: int = 0) -> None:
        def size(axis: int, dim: int | str) -> int:
            if isinstance(dim, int):
                return dim
            return {0: 1, 2: window + _SLACK if "sliding" in dim else room, 3: head_size}[axis]

        self._session, self._ports = session, {port.name: port for port in session.get_inputs()}
        self._cache = {
            name: np.zeros([size(*each) for each in enumerate(port.shape)], np.float32)
            for name, port in self._ports.items()
            if name.startswith("past")
        }
        self.length = 0
        """How many tokens it has read."""

    def read(self, tokens: Sequence[int]) -> Any:
        """Goes on from what it has read so far, and returns the scores of the next token."""
        feeds = {"input_ids": np.array([tokens], np.int64)}
        feeds["attention_mask"] = np.ones((1, self.length + len(tokens)), np.int64)
        if port := self._ports.get(
            "position_ids"
        ):  # A model that can also see images takes three for each token.
            positions = self.length + np.arange(len(tokens), dtype=np.int64)
            feeds["position_ids"] = np.tile(positions, [*port.shape[:-2], 1, 1])
        self.length += len(tokens)
        return self._logits(feeds)[0, -1]

    def greedy(self, prompt: Sequence[int]) -> Iterator[int]:
        """It reads a token only when it is asked for the next."""
        tokens = list(prompt)
        while True:
            tokens = [int(self.read(tokens).argmax())]
            yield tokens[0]

    def _logits(self, feeds: dict[str, Any]) -> Any:
        wanted = ["logits", *map(present_of, self._cache)]
        logits, *present = self._session.run(wanted, feeds | self._cache)
        self._cache = dict(zip(self._cache, present, strict=True))
        return logits


class InPlaceDecoder(Decoder):
    """Binds each cache and state as both the past and the present one, so that a call updates it where it lies."""

    def __init__(self, session: Any, head_size: int, room: int, window: int = 0) -> None:
        super().__init__(session, head_size, room, window)
        self._binding = session.io_binding()
        self._binding.bind_output("logits")
        for name, memory in self._cache.items():
            place = ("cpu", 0, memory.dtype, memory.shape, memory.ctypes.data)
            self._binding.bind_input(name, *place)
            self._binding.bind_output(present_of(name), *place)

    def _logits(self, feeds: dict[str, Any]) -> Any:
        for name, array in feeds.items():
            self._binding.bind_cpu_input(name, array)
        self._session.run_with_iobinding(self._binding)
        return self._binding.get_outputs()[0].numpy()


def window_of(settings: dict[str, Any]) -> int:
    """`settings` are the `model` of the builder's genai_config.json."""
    return int(settings["decoder"].get("sliding_window", {}).get("window_size", 0))


def chat(
    start: Callable[[], Decoder], tokenizer: Any, ends: Collection[int], questions: Sequence[str], most: int
) -> Iterator[str]:
    """The answers. A later turn reads only what is new, unless the model's template has reworded the earlier ones."""
    messages: list[dict[str, str]] = []
    decoder, read = start(), ""
    for question in questions:
        messages.append({"role": "user", "content": question})
        text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        if not text.startswith(read):
            decoder, read = start(), ""
        answer: list[int] = []
        for token in islice(
            decoder.greedy(tokenizer.encode(text[len(read) :], add_special_tokens=False)), most
        ):
            answer.append(token)
            if token in ends:
                break
        read = text + tokenizer.decode(answer[:-1])
        messages.append({"role": "assistant", "content": tokenizer.decode(answer, skip_special_tokens=True)})
        yield messages[-1]["content"]


def main() -> None:
    from transformers import AutoTokenizer, GenerationConfig

    parser = argparse.ArgumentParser(description="Chat with a decoder from onnxruntime-genai's builder.")
    parser.add_argument("bundle", type=Path)
    parser.add_argument("questions", nargs="+")
    parser.add_argument(
        "--source", help="the checkpoint or the builder's folder, if it has moved since the build"
    )
    parser.add_argument("--tokens", type=int, default=100, help="the most tokens in an answer")
    arguments = parser.parse_args()
    session = farm_runtime.load(arguments.bundle)
    source = arguments.source or json.loads((arguments.bundle / "bundle.json").read_bytes())["source"]
    name, _, revision = (
        source.removeprefix("hf://").partition("@") if source.startswith("hf://") else (source, "", "")
    )
    name = str(Path(name).parent) if name.endswith(".onnx") else name
    stated = session.get_modelmeta().custom_metadata_map.get("genai_config")
    settings = json.loads(stated or Path(name, "genai_config.json").read_bytes())["model"]
    tokenizer, ends = (
        AutoTokenizer.from_pretrained(name, revision=revision or None),
        settings.get("eos_token_id"),
    )
    with contextlib.suppress(OSError):  # A checkpoint may name further tokens that end a turn.
        ends = ends or GenerationConfig.from_pretrained(name, revision=revision or None).eos_token_id
    sizes = settings["decoder"]["head_size"], settings["context_length"], window_of(settings)
    start, ends = partial(InPlaceDecoder, session, *sizes), {tokenizer.eos_token_id, *np.ravel(ends)}
    answers = chat(start, tokenizer, ends, arguments.questions, arguments.tokens)
    for question, answer in zip(arguments.questions, answers, strict=True):
        print(f"> {question}\n{answer}\n", flush=True)


if __name__ == "__main__":
    main()
