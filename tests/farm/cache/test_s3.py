import random
import socket
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest

from farm.cache import Cache, Key, Verified
from farm.cache.store import entry_name
from farm.stores import client
from tests.harness.seaweedfs import BUCKET, s3_environment  # noqa: F401

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("s3_environment")]

KEY = Key("code", {"graph": "a"})
OTHER = Key("code", {"graph": "b"})


@pytest.fixture
def url(request):
    """fsspec keeps clients, and a client keeps the environment that it first saw."""
    fsspec.get_filesystem_class("s3").clear_instance_cache()
    return f"s3://{BUCKET}/{request.node.name}"


def test_what_one_client_writes_another_reads(url):
    reader = Cache(url, read_only=True, warn=pytest.fail)
    assert (reader.is_empty(), reader.get(KEY)) == (True, None)
    fsspec.get_filesystem_class("s3").clear_instance_cache()
    payload = random.Random(0).randbytes(6 * 2**20)
    Cache(url, warn=pytest.fail).put(KEY, payload)
    reader.put(OTHER, b"not written")
    assert (reader.is_empty(), reader.get(KEY), reader.get(OTHER)) == (False, payload, None)


def test_writers_at_once(url):
    cache = Cache(url, warn=pytest.fail)
    keys = [Key("code", {"n": str(n % 8)}) for n in range(64)]

    def put_and_get(key):
        cache.put(key, key.digest.encode() * 1000)
        return cache.get(key)

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(put_and_get, keys)) == [key.digest.encode() * 1000 for key in keys]
    assert cache.verify(repair=False) == Verified(8, 0, (), 0)


def test_damage_and_upkeep(url):
    cache, s3 = Cache(url, warn=pytest.fail), fsspec.filesystem("s3")
    cache.put(KEY, b"a")
    cache.put(OTHER, b"b")
    s3.pipe_file(f"{url}/entries/notes.txt", b"mine")
    damaged = entry_name(KEY.digest)
    s3.pipe_file(f"{url}/{damaged}", s3.cat_file(f"{url}/{damaged}")[:-1])
    assert cache.get(KEY) is None
    assert cache.verify(repair=False) == Verified(1, 0, (damaged,), 0)
    cache.put(KEY, b"a")
    assert (cache.get(KEY), cache.stats().entries) == (b"a", 2)
    assert cache.stats().most_recent_use == max(
        s3.modified(f"{url}/{entry_name(key.digest)}").timestamp() for key in (KEY, OTHER)
    )

    assert cache.prune(older_than=3600).removed == 0
    assert cache.prune(max_bytes=0).removed == 2
    assert cache.is_empty()
    assert s3.cat_file(f"{url}/entries/notes.txt") == b"mine"


def test_a_wrong_secret_is_one_warning(url, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-secret")
    cache = Cache(url, warn=(warnings := []).append)
    cache.is_empty()
    cache.put(KEY, b"a")
    assert (cache.get(KEY), len(warnings)) == (None, 1)
    assert "wrong-secret" not in warnings[0]


def test_a_server_that_never_answers_is_one_warning(url, monkeypatch):
    monkeypatch.setattr(client, "ANSWER_SECONDS", 2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"http://127.0.0.1:{silent.getsockname()[1]}")
        cache = Cache(url, warn=(warnings := []).append)
        assert cache.get(KEY) is None
        cache.put(KEY, b"a")
    assert warnings == [f"cannot read the cache at {url}: no answer in 2 s; going on without it"]
