"""A real S3 server on loopback. Import the `s3_environment` fixture into a test module to use it."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

import pytest

BUCKET = "farm"
KEY, SECRET = "farm-test-key", "farm-test-secret"
_START_SECONDS = 90


@pytest.fixture(scope="module")
def s3_environment(tmp_path_factory) -> Iterator[dict[str, str]]:
    """The variables with which a process reaches the bucket s3://farm, and nothing else."""
    s3fs = pytest.importorskip("s3fs")
    weed = os.environ.get("WEED") or shutil.which("weed")
    if not weed:
        pytest.skip("needs SeaweedFS: put `weed` on PATH, or name it in $WEED")
    folder = tmp_path_factory.mktemp("seaweedfs")
    with _server(weed, folder) as endpoint, pytest.MonkeyPatch.context() as patch:
        environment = {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ENDPOINT_URL_S3": endpoint,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }
        for name, value in environment.items():
            patch.setenv(name, value)
        s3fs.S3FileSystem(skip_instance_cache=True).mkdir(BUCKET)
        yield environment


@contextlib.contextmanager
def _server(weed: str, folder: Path) -> Iterator[str]:
    credentials = [{"accessKey": KEY, "secretKey": SECRET}]
    identity = {"name": "farm", "credentials": credentials, "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    services = ("master", "volume", "filer", "s3")
    ports = _free_ports([f"{service}.port{kind}" for service in services for kind in ("", ".grpc")])
    command = [
        *(weed, "server", "-s3", f"-dir={folder}", f"-s3.config={folder / 's3.json'}"),
        *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-s3.port.iceberg=0"),
        *("-master.volumeSizeLimitMB=256", "-volume.max=32", "-volume.minFreeSpace=0"),
        *(f"-{flag}={port}" for flag, port in ports.items()),
    ]
    with (folder / "log").open("wb") as log:
        server = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + _START_SECONDS
        while not _listens(ports["s3.port"]):
            if server.poll() is not None or time.monotonic() > deadline:
                pytest.fail(f"SeaweedFS did not start:\n{(folder / 'log').read_text()[-3000:]}")
            time.sleep(0.2)
        yield f"http://127.0.0.1:{ports['s3.port']}"
    finally:
        server.kill()
        server.wait()
        for flag, port in ports.items():  # It leaves a Unix socket for each port, whatever $TMPDIR says.
            service = flag.replace(".port", "").replace(".", "-")
            Path(f"/tmp/seaweedfs-{service}-{port}.sock").unlink(missing_ok=True)


def _free_ports(names: list[str]) -> dict[str, int]:
    with contextlib.ExitStack() as held:
        sockets = {name: held.enter_context(socket.create_server(("127.0.0.1", 0))) for name in names}
        return {name: each.getsockname()[1] for name, each in sockets.items()}


def _listens(port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0
