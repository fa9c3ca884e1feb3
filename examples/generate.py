"""A chat with a decoder, from one bundle: it reads each question at once, and answers a token at a time.

`make chat` exports SmolLM2 with 4-bit weights, builds it, and runs this:

python examples/generate.py build/smollm2 models/smollm2-int4 "Why is the sky blue?" "And at sunset?"
"""

import argparse
import json
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

import farm_runtime

_PAST, _PRESENT = "past_key_values", "present"


class Decoder:
    """Feeds back the cache that each call returns. `session` is a bundle or an `onnxruntime.InferenceSession`."""

    def __init__(self, session: Any, head_size: int, room: int = 0) -> None:
        ports = {port.name: port for port in session.get_inputs()}
        self._session, self._wants_positions = session, "position_ids" in ports
        self._cache = {
            name: np.zeros((1, port.shape[1], room, head_size), np.float32)
            for name, port in ports.items()
            if name.startswith(_PAST)
        }
        self.length = 0
        """How many tokens it has read."""

    def greedy(self, prompt: Sequence[int]) -> Iterator[int]:
        """Goes on from what it has read so far. It reads a token only when it is asked for the next."""
        tokens = list(prompt)
        while True:
            feeds = {"input_ids": np.array([tokens], np.int64)}
            feeds["attention_mask"] = np.ones((1, self.length + len(tokens)), np.int64)
            if self._wants_positions:
                feeds["position_ids"] = self.length + np.arange(len(tokens), dtype=np.int64)[None]
            self.length += len(tokens)
            tokens = [int(self._logits(feeds)[0, -1].argmax())]
            yield tokens[0]

    def _logits(self, feeds: dict[str, Any]) -> Any:
        wanted = ["logits", *(name.replace(_PAST, _PRESENT) for name in self._cache)]
        logits, *present = self._session.run(wanted, feeds | self._cache)
        self._cache = dict(zip(self._cache, present, strict=True))
        return logits


class InPlaceDecoder(Decoder):
    """Binds memory for `room` tokens as both the past and the present cache, so that a call only appends to it."""

    def __init__(self, session: Any, head_size: int, room: int) -> None:
        super().__init__(session, head_size, room)
        self._binding = session.io_binding()
        self._binding.bind_output("logits")
        for name, memory in self._cache.items():
            place = ("cpu", 0, memory.dtype, memory.shape, memory.ctypes.data)
            self._binding.bind_input(name, *place)
            self._binding.bind_output(name.replace(_PAST, _PRESENT), *place)

    def _logits(self, feeds: dict[str, Any]) -> Any:
        for name, array in feeds.items():
            self._binding.bind_cpu_input(name, array)
        self._session.run_with_iobinding(self._binding)
        return self._binding.get_outputs()[0].numpy()


def chat(decoder: Decoder, tokenizer: Any, questions: Sequence[str], most: int) -> Iterator[str]:
    """The answers. A later turn reads only what is new: the cache holds the rest."""
    messages: list[dict[str, str]] = []
    read = ""
    for question in questions:
        messages.append({"role": "user", "content": question})
        text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        answer: list[int] = []
        for token in islice(
            decoder.greedy(tokenizer.encode(text[len(read) :], add_special_tokens=False)), most
        ):
            answer.append(token)
            if token == tokenizer.eos_token_id:
                break
        read = text + tokenizer.decode(answer[:-1])
        messages.append({"role": "assistant", "content": tokenizer.decode(answer, skip_special_tokens=True)})
        yield messages[-1]["content"]


def main() -> None:
    from transformers import AutoTokenizer

    parser = argparse.ArgumentParser(description="Chat with a decoder from onnxruntime-genai's builder.")
    parser.add_argument("bundle")
    parser.add_argument("export", help="the builder's folder, which has the tokenizer")
    parser.add_argument("questions", nargs="+")
    parser.add_argument("--tokens", type=int, default=100, help="the most tokens in an answer")
    arguments = parser.parse_args()
    config = json.loads(Path(arguments.export, "genai_config.json").read_bytes())["model"]
    decoder = InPlaceDecoder(
        farm_runtime.load(arguments.bundle), config["decoder"]["head_size"], config["context_length"]
    )
    answers = chat(
        decoder, AutoTokenizer.from_pretrained(arguments.export), arguments.questions, arguments.tokens
    )
    for question, answer in zip(arguments.questions, answers, strict=True):
        print(f"> {question}\n{answer}\n", flush=True)


if __name__ == "__main__":
    main()
