"""The public names of `passes` are a promise: they grow only on purpose, and never shrink."""

from tests.passes.surface import PINNED, surface


def test_nothing_promised_is_gone():
    assert set(PINNED.read_text().splitlines()) - set(surface()) == set()


def test_all_that_is_public_is_pinned():
    added = set(surface()) - set(PINNED.read_text().splitlines())
    assert not added, "to promise these for ever, run `python -m tests.passes.surface`"
