import errno
import hashlib
import os
import random
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from farm.cache import Cache, Key, Pruned, Verified
from farm.cache import entry_format as entry
from farm.cache.store import entry_name, temporary_name
from farm.stores import client
from farm_runtime.errors import FarmError, UsageError

KEY = Key("code", {"graph": "a", "target": "b"})
OTHER = Key("code", {"graph": "c", "target": "b"})
DAY = 86_400


@pytest.fixture(params=["folder", "url"])
def cache(request, tmp_path):
    """Both kinds of store keep their files in tmp_path. A warning fails the test."""
    return Cache(tmp_path if request.param == "folder" else f"local://{tmp_path}", warn=pytest.fail)


@pytest.fixture
def file_of(tmp_path):
    return lambda key: tmp_path / entry_name(key.digest)


def age(path: Path, seconds: float) -> None:
    os.utime(path, (time.time() - seconds,) * 2)


def test_keys_differ_wherever_the_boundaries_between_their_parts_do():
    keys = [
        Key("a", {"b": "c"}),
        Key("ab", {"": "c"}),
        Key("a", {"bc": ""}),
        Key("a", {"c": "b"}),
        Key("a", {"b": "c", "": ""}),
        Key("a", {"b": "c\udcff"}),
    ]
    assert len({key.digest for key in keys}) == len(set(keys)) == len(keys)


def test_a_key_ignores_order_and_later_changes():
    ingredients = {"target": "b", "graph": "a"}
    key = Key("code", ingredients)
    ingredients["graph"] = "changed"
    assert (key, key.digest, key.ingredients) == (KEY, KEY.digest, KEY.ingredients)


@pytest.mark.parametrize("payload", [b"", b"code" * 100_000], ids=["empty", "large"])
def test_round_trip(cache, payload):
    assert (cache.is_empty(), cache.get(KEY)) == (True, None)
    cache.put(KEY, payload)
    assert (cache.is_empty(), cache.get(KEY), cache.get(OTHER)) == (False, payload, None)
    assert cache.stats().entries == 1
    assert 0 < cache.stats().total_bytes < 5000


def test_an_ingredient_may_be_a_path_that_is_not_utf8(cache):
    key = Key("plan", {"model": os.fsdecode(b"caf\xe9.onnx")})
    cache.put(key, b"plan")
    assert cache.get(key) == b"plan"


def test_an_entry_is_immutable(cache):
    cache.put(KEY, b"first")
    cache.put(KEY, b"second")
    assert cache.get(KEY) == b"first"


def test_every_flipped_bit_and_truncation_is_damage():
    sound = entry.encode(KEY, b"payload")
    flipped = [
        sound[:at] + bytes([sound[at] ^ 1 << bit]) + sound[at + 1 :]
        for at in range(len(sound))
        for bit in range(8)
    ]
    for stored in [*flipped, *(sound[:end] for end in range(len(sound))), sound + b"\0"]:
        assert entry.decode(stored, KEY.digest) is entry.Unusable.DAMAGED


@pytest.mark.parametrize("stored", [b"", entry.encode(KEY, b"old")[:-3], entry.encode(OTHER, b"misplaced")])
def test_a_damaged_entry_is_a_miss_and_is_replaced(cache, file_of, stored):
    cache.put(KEY, b"old")
    file_of(KEY).write_bytes(stored)
    assert cache.get(KEY) is None
    cache.put(KEY, b"new")
    assert cache.get(KEY) == b"new"


def test_a_newer_entry_is_a_miss_and_is_left_alone(cache, file_of):
    cache.put(KEY, b"old")
    file_of(KEY).write_bytes(newer := entry.seal(entry.FORMAT + 1, b"anything"))
    cache.put(KEY, b"new")
    assert cache.get(KEY) is None
    assert cache.verify(repair=True) == Verified(sound=0, newer=1, damaged=(), removed=0)
    assert file_of(KEY).read_bytes() == newer


def test_verify_removes_only_when_asked(cache, file_of):
    cache.put(KEY, b"a")
    cache.put(OTHER, b"b")
    file_of(KEY).write_bytes(b"junk")
    assert cache.verify(repair=False) == Verified(1, 0, (entry_name(KEY.digest),), removed=0)
    assert cache.verify(repair=True) == Verified(1, 0, (entry_name(KEY.digest),), removed=1)
    assert cache.verify(repair=False) == Verified(1, 0, (), removed=0)


def test_prune_keeps_the_recently_used(tmp_path, file_of):
    cache = Cache(tmp_path, warn=pytest.fail)
    keys = [Key("code", {"n": str(n)}) for n in range(5)]
    for days, key in enumerate(keys):
        cache.put(key, b"code")
        age(file_of(key), days * DAY)
    size = file_of(keys[0]).stat().st_size
    cache.get(keys[4])

    assert cache.prune() == Pruned(0, 0, 5, 5 * size, 0)
    assert cache.prune(older_than=timedelta(days=2.5)) == Pruned(1, size, 4, 4 * size, 0)
    assert cache.prune(max_bytes=3 * size) == Pruned(1, size, 3, 3 * size, 0)
    assert [file_of(key).exists() for key in keys] == [True, True, False, False, True]
    with pytest.raises(UsageError, match="negative"):
        cache.prune(older_than=-1)


def test_upkeep_touches_only_the_caches_own_files(cache, tmp_path, file_of):
    cache.put(KEY, b"code")
    folder = file_of(KEY).parent
    foreign = [tmp_path / KEY.digest, tmp_path / "entries" / "a.txt", folder / "a.tmp", folder / OTHER.digest]
    stale, in_flight = (tmp_path / temporary_name(entry_name(KEY.digest)) for _ in range(2))
    for path in [*foreign, stale, in_flight]:
        path.write_text("mine")
        age(path, 0 if path == in_flight else DAY)

    assert cache.verify(repair=True) == Verified(1, 0, (), 0)
    pruned = cache.prune(max_bytes=0)
    assert (pruned.removed, pruned.temporary_files_removed) == (1, 1)
    assert {path for path in tmp_path.rglob("*") if path.is_file()} == {*foreign, in_flight}
    assert cache.is_empty()


def test_upkeep_leaves_another_programs_store_of_the_same_layout(cache, tmp_path, file_of):
    cache.put(KEY, b"code")
    size, theirs = file_of(KEY).stat().st_size, tmp_path / entry_name(hashlib.sha256(b"theirs").hexdigest())
    theirs.parent.mkdir(exist_ok=True)
    theirs.write_bytes(b"theirs")
    assert cache.verify(repair=True) == Verified(1, 0, (), 0)
    assert cache.prune(max_bytes=0) == Pruned(1, size, 0, 0, 0)
    assert theirs.read_bytes() == b"theirs"


def test_an_entry_never_inflates_past_the_limit(monkeypatch):
    stored = entry.encode(KEY, bytes(2000))
    monkeypatch.setattr(entry, "MAX_PAYLOAD_BYTES", 1000)
    assert entry.decode(stored, KEY.digest) is entry.Unusable.DAMAGED


def test_writers_readers_and_upkeep_at_once(cache):
    payloads = {Key("code", {"n": str(n)}): random.Random(n).randbytes(100_000) for n in range(4)}

    def build(seed):
        for key in random.Random(seed).choices(list(payloads), k=60):
            cache.put(key, payloads[key])
            assert cache.get(key) in (None, payloads[key])

    with ThreadPoolExecutor(4) as pool:
        builds = [pool.submit(build, seed) for seed in range(4)]
        while not all(each.done() for each in builds):
            assert cache.verify(repair=True).damaged == ()
            cache.prune(max_bytes=200_000)
    assert [each.result() for each in builds] == [None] * 4


def test_teammates_get_what_the_umask_allows(cache, file_of):
    before = os.umask(0o002)
    try:
        cache.put(KEY, b"code")
    finally:
        os.umask(before)
    assert (file_of(KEY).stat().st_mode & 0o777, file_of(KEY).parent.stat().st_mode & 0o777) == (0o664, 0o775)


def test_read_only_changes_nothing(tmp_path, file_of):
    Cache(tmp_path, warn=pytest.fail).put(KEY, b"code")
    os.utime(file_of(KEY), (5, 5))
    cache = Cache(tmp_path, read_only=True, warn=pytest.fail)
    cache.put(OTHER, b"more")
    assert (cache.get(KEY), cache.get(OTHER), file_of(KEY).stat().st_mtime) == (b"code", None, 5)
    for change in (lambda: cache.prune(0), lambda: cache.verify(repair=True)):
        with pytest.raises(UsageError, match="read-only"):
            change()


def test_the_default_location(tmp_path, monkeypatch):
    def location(given=None):
        return Cache(given, warn=pytest.fail).location

    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("FARM_CACHE", "/team")
    monkeypatch.setenv("XDG_CACHE_HOME", "/xdg")
    assert (location("~/mine"), location("file:///mine"), location()) == (
        f"{tmp_path}/mine",
        "/mine",
        "/team",
    )
    monkeypatch.delenv("FARM_CACHE")
    assert location() == "/xdg/compile-farm"
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert location() == f"{tmp_path}/.cache/compile-farm"


def test_a_full_disk_warns_once_leaves_nothing_and_still_serves(tmp_path, monkeypatch, file_of):
    cache = Cache(tmp_path, warn=(warnings := []).append)
    cache.put(KEY, b"code")

    def write_half(path, content):
        path.write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_half)
    cache.put(OTHER, b"more")
    cache.put(OTHER, b"more")
    assert len(warnings) == 1
    assert "No space left" in warnings[0]
    assert cache.get(KEY) == b"code"
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [file_of(KEY)]


def test_a_file_in_place_of_the_folder(tmp_path):
    (tmp_path / "file").touch()
    cache = Cache(tmp_path / "file", warn=(warnings := []).append)
    assert cache.is_empty()
    cache.put(KEY, b"code")
    assert (cache.get(KEY), len(warnings)) == (None, 1)
    with pytest.raises(FarmError, match="Not a directory"):
        cache.stats()


@pytest.fixture
def failing(tmp_path, monkeypatch):
    """Gives a cache whose driver calls `fault` before each read."""

    def failing(fault, user=""):
        class Failing(MemoryFileSystem):
            cachable = False

            def cat_file(self, path, *args, **more):
                fault(path)
                return super().cat_file(path, *args, **more)

        fsspec.register_implementation("failing", Failing, clobber=True)
        warnings = []
        return Cache(f"failing://{user}host{tmp_path}", warn=warnings.append), warnings

    return failing


def test_a_silent_store_is_given_up_once(failing, monkeypatch):
    monkeypatch.setattr(client, "ANSWER_SECONDS", 0.05)
    reads, release = [], threading.Event()
    cache, warnings = failing(lambda path: (reads.append(path), release.wait()))
    assert cache.is_empty()
    cache.put(KEY, b"code")
    assert (cache.get(KEY), len(warnings)) == (None, 1)
    assert len(reads) <= 1
    assert "no answer in" in warnings[0]
    release.set()


def test_one_forbidden_entry_does_not_cost_the_others(failing):
    def forbid(path):
        if not path.endswith(KEY.digest):
            raise PermissionError("Access Denied")

    cache, warnings = failing(forbid)
    assert cache.get(OTHER) is None
    MemoryFileSystem().pipe_file(f"{cache.location}/{entry_name(KEY.digest)}", entry.encode(KEY, b"code"))
    assert (cache.get(KEY), len(warnings)) == (b"code", 1)


def test_messages_hold_no_credentials(failing):
    def leak(path):
        raise RuntimeError(f"{path}: wrong password s3cr/et for https://host/x?Signature=t0ken")

    cache, warnings = failing(leak, user="me:s3cr%2Fet@")
    cache.get(KEY)
    with pytest.raises(FarmError) as raised:
        cache.stats()
    for text in (*warnings, str(raised.value), cache.location):
        assert "failing://host" in text
        assert "s3cr" not in text
        assert "t0ken" not in text


def test_a_server_that_refuses_connections(failing):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        cache, warnings = failing(lambda _: socket.create_connection(not_listening.getsockname()))
        cache.put(KEY, b"code")
        assert cache.get(KEY) is None
    assert warnings == [f"cannot read the cache at {cache.location}: Connection refused; going on without it"]


@pytest.mark.parametrize("url", ["ftp://me:secret@127.0.0.1/cache", "zip://cache::file://cache.zip"])
def test_a_store_that_would_lose_entries_in_silence_is_refused(url):
    with pytest.raises(UsageError, match=f"cannot be at {url[:6]}, because") as raised:
        Cache(url, warn=pytest.fail)
    assert "secret" not in str(raised.value)


def test_a_driver_with_one_connection_serves_many_threads(failing):
    connection = threading.Lock()

    def mix_up(path):
        if not connection.acquire(blocking=False):
            raise FileNotFoundError(path)
        time.sleep(0.005)
        connection.release()

    cache, warnings = failing(mix_up)
    cache.put(KEY, b"code")
    with ThreadPoolExecutor(4) as threads:
        assert (list(threads.map(cache.get, [KEY] * 8)), warnings) == ([b"code"] * 8, [])


def test_a_store_that_tells_no_ages_is_pruned_only_by_size(tmp_path, monkeypatch):
    monkeypatch.setattr(client, "_TIME_FIELDS", ())
    cache = Cache(f"local://{tmp_path}", warn=pytest.fail)
    cache.put(KEY, b"code")
    assert (cache.stats().entries, cache.stats().least_recent_use) == (1, None)
    with pytest.raises(FarmError, match="pruned only by size"):
        cache.prune(older_than=DAY)
    assert cache.prune(max_bytes=0).removed == 1


def test_an_unknown_protocol_or_missing_driver_is_a_usage_error():
    with pytest.raises(UsageError, match='"memry" is unknown; did you mean "memory"'):
        Cache("memry://cache", warn=pytest.fail)
    fsspec.register_implementation("undriven", "absent_package.FileSystem", clobber=True, errtxt="Install it")
    with pytest.raises(UsageError, match="needs a package that is missing: Install it"):
        Cache("undriven://cache", warn=pytest.fail)
