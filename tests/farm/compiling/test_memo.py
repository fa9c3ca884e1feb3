"""Look it up, or have it made, once. The kinds' own rules are tested with each kind."""

import asyncio

import pytest

from farm.cache import Cache, Key
from farm.compiling.memo import Lookup, Memo
from farm.compiling.shelf import CacheShelf
from farm_runtime.records import Record


class Word(Record):
    text: str


class Maker:
    def __init__(self, folder):
        self._folder, self.asked = folder, []

    def memo(self, *, keeps=True, read_only=False):
        return Memo(CacheShelf(Cache(self._folder, read_only=read_only, warn=pytest.fail)), keeps=keeps)

    async def words(self, memo, names, *, afresh=False, **rules):
        async def make(found):
            missing = [name for name in names if name not in found]
            self.asked += missing
            await asyncio.sleep(0)
            return {name: Word(text=name) for name in missing}

        lookups = {name: Lookup(Key("code", {"name": name}), Word, **rules) for name in names}
        got = await memo.several(lookups, make, afresh=afresh)
        assert got == {name: Word(text=name) for name in names}

    def build(self, *callers, memo=None, **rules):
        """Each caller wants one word for each of its letters, and all ask at once. Gives what was made."""
        memo, self.asked = memo or self.memo(), []

        async def run():
            await asyncio.wait_for(asyncio.gather(*(self.words(memo, each, **rules) for each in callers)), 30)

        asyncio.run(run())
        return "".join(sorted(self.asked))


@pytest.fixture
def maker(tmp_path):
    return Maker(tmp_path)


def test_callers_that_overlap_in_any_order_have_each_result_made_once(maker):
    assert maker.build("ab", "ba", "bc", "ca") == "abc"
    assert maker.build("abcd") == "d"


def test_what_may_not_be_kept_is_made_again(maker):
    assert maker.build("ab", "ab", may_keep=lambda word: word.text == "a") == "abb"
    assert maker.build("c", memo=maker.memo(keeps=False)) == "c"
    assert maker.build("abc") == "bc"


def test_a_result_is_made_again_if_it_does_not_serve_or_is_wanted_afresh(maker):
    maker.build("ab")
    assert maker.build("ab", serves=lambda word: word.text == "a") == "b"
    assert maker.build("ab", afresh=True) == "ab"


def test_a_build_remembers_what_a_read_only_cache_cannot_keep(maker):
    assert maker.build("a", "a", memo=maker.memo(read_only=True)) == "a"
    assert maker.build("a") == "a"


def test_a_maker_that_fails_holds_nobody_up(maker):
    memo = maker.memo()

    async def fail():
        raise OSError

    async def run():
        failing = memo.one(Lookup(Key("code", {"name": "a"}), Word), fail)
        return await asyncio.gather(failing, maker.words(memo, "a"), return_exceptions=True)

    assert [type(each) for each in asyncio.run(run())] == [OSError, type(None)]
