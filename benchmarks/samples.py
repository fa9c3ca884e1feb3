"""Writes real inputs for the pretrained models, as batches in .npz files. Needs the `export` extra.

pip install --no-deps --target build/corpora gensim scikit-image
python -m benchmarks.samples minilm vit --corpora build/corpora -o models/samples

The sentences are news and film reviews from gensim's test data, and the pictures are scikit-image's. In each model's
folder, `tune-N.npz` and `test-N.npz` share no article and no picture. `timed.npz` holds more test items: for text, a
batch whose tokens are 60% real.
"""

import argparse
import random
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from benchmarks.export_models import MODELS

NAMES = ("minilm", "e5", "bert", "mpnet", "reranker", "vit")
_TEXTS_OF_A_BATCH, _PICTURES_OF_A_BATCH = 16, 2
_BATCHES = {"tune": 4, "test": 16}
_REAL_SHARE = 0.6
_LONGEST = 128
_QUERY_WORDS = 9
_PICTURES = {
    "tune": ("astronaut.png", "coffee.png", "hubble_deep_field.jpg", "coins.png", "grass.png", "ihc.png"),
    "test": (
        *("chelsea.png", "rocket.jpg", "motorcycle_left.png", "camera.png"),
        *("retina.jpg", "clock_motion.png", "brick.png", "page.png"),
    ),
}

Feeds = dict[str, Any]
_Item = tuple[str, ...]
"""A sentence, or a query and a passage."""


def _documents(corpora: Path, part: str) -> list[list[str]]:
    """Each as its sentences. Every fourth is for tuning."""
    folder = corpora / "gensim/test/test_data"
    news = (folder / "lee_background.cor").read_text().splitlines()
    reviews = (folder / "pang_lee_polarity.cor").read_text("cp1252").splitlines()
    documents = [re.split(r'(?<=[a-z"][.?!]) (?=[A-Z"])', text.strip()) for text in dict.fromkeys(news)]
    documents += [[line.split(maxsplit=1)[1].strip()] for line in reviews]
    return [each for number, each in enumerate(documents) if (number % 4 == 0) == (part == "tune")]


def _items(name: str, corpora: Path, part: str) -> list[_Item]:
    draw, documents = random.Random(0), _documents(corpora, part)
    items: list[_Item]
    if name == "reranker":
        # An article's first words ask for the rest of it, and not for another article.
        articles = [each for each in documents if len(each) > 2]
        items = [
            (" ".join(article[0].split()[:_QUERY_WORDS]), " ".join(answer[1 : draw.randint(2, 4)]))
            for article in articles
            for answer in (article, draw.choice(articles))
        ]
    else:
        items = [(("query: " if name == "e5" else "") + draw.choice(each),) for each in documents]
    draw.shuffle(items)
    return items


def _text_batches(name: str, corpora: Path) -> Iterator[tuple[str, Feeds]]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODELS[name].repository)

    def tokenised(items: Sequence[_Item]) -> Feeds:
        columns = map(list, zip(*items, strict=True))
        options = {"return_token_type_ids": name != "mpnet", "return_tensors": "np"}
        return dict(tokenizer(*columns, padding=True, truncation=True, max_length=_LONGEST, **options))

    parts = {part: _items(name, corpora, part) for part in _BATCHES}
    # News agencies repeat a sentence from one article to the next.
    parts["test"] = [item for item in parts["test"] if item not in parts["tune"]]
    for part, items in parts.items():
        for number in range(_BATCHES[part]):
            yield f"{part}-{number}", tokenised(items[number * _TEXTS_OF_A_BATCH :][:_TEXTS_OF_A_BATCH])
    draw = random.Random(0)
    drawn = (tokenised(draw.sample(parts["test"], _TEXTS_OF_A_BATCH)) for _ in range(200))
    yield "timed", min(drawn, key=lambda feeds: abs(feeds["attention_mask"].mean() - _REAL_SHARE))


def _picture_batches(name: str, corpora: Path) -> Iterator[tuple[str, Feeds]]:
    processor = transformers.AutoImageProcessor.from_pretrained(MODELS[name].repository)

    def processed(files: Sequence[str]) -> Feeds:
        pictures = [transformers.image_utils.load_image(str(corpora / "skimage/data" / f)) for f in files]
        return dict(processor(pictures, return_tensors="np"))

    for part, files in _PICTURES.items():
        for number, first in enumerate(range(0, len(files), _PICTURES_OF_A_BATCH)):
            yield f"{part}-{number}", processed(files[first : first + _PICTURES_OF_A_BATCH])
    yield "timed", processed(_PICTURES["test"][:_PICTURES_OF_A_BATCH])


def main() -> None:
    parser = argparse.ArgumentParser(description="Write real inputs for the pretrained models.")
    parser.add_argument("names", nargs="+", choices=NAMES, metavar="NAME", help=", ".join(NAMES))
    parser.add_argument("--corpora", type=Path, required=True, help="where pip put gensim and scikit-image")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="DIR")
    arguments = parser.parse_args()
    for name in arguments.names:
        (arguments.output / name).mkdir(parents=True, exist_ok=True)
        for label, feeds in (_picture_batches if name == "vit" else _text_batches)(name, arguments.corpora):
            np.savez(arguments.output / name / label, **feeds)


if __name__ == "__main__":
    main()
