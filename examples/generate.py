"""Greedy generation with a key-value cache. Each call picks the prefill or the decode variant by its shapes.

python -m benchmarks.export_models smollm2-kv -o models
farm build examples/smollm2.yaml
python examples/generate.py build/smollm2 "Why is the sky blue?"
"""

import argparse
from collections.abc import Iterator, Sequence
from itertools import islice, takewhile
from typing import Any

import numpy as np

import farm

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"


def greedy_tokens(session: Any, prompt: Sequence[int]) -> Iterator[int]:
    """`session` is a bundle from `farm.load`, or an `onnxruntime.InferenceSession`."""
    past = {
        port.name: np.zeros((1, port.shape[1], 0, port.shape[3]), np.float32)
        for port in session.get_inputs()
        if port.name.startswith("past_key_values.")
    }
    wanted = ["logits", *(name.replace("past_key_values", "present") for name in past)]
    tokens, seen = list(prompt), 0
    while True:
        total = seen + len(tokens)
        feeds = {
            "input_ids": np.array([tokens], np.int64),
            "position_ids": np.arange(seen, total, dtype=np.int64)[None],
            "attention_mask": np.ones((1, total), np.int64),
        }
        logits, *present = session.run(wanted, feeds | past)
        past = dict(zip(past, present, strict=True))
        tokens, seen = [int(logits[0, -1].argmax())], total
        yield tokens[0]


def main() -> None:
    from transformers import AutoTokenizer

    parser = argparse.ArgumentParser(description="Answer a question with a bundle of SmolLM2.")
    parser.add_argument("bundle")
    parser.add_argument("question")
    parser.add_argument("--tokens", type=int, default=20, help="the most tokens to generate")
    arguments = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(REPOSITORY)
    tokens = greedy_tokens(farm.load(arguments.bundle), tokenizer.encode(CHAT.format(arguments.question)))
    answer = takewhile(lambda token: token != tokenizer.eos_token_id, islice(tokens, arguments.tokens))
    print(tokenizer.decode(list(answer)))


if __name__ == "__main__":
    main()
