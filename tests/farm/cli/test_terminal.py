"""The command as a process: on a terminal, in a pipe, and interrupted."""

import contextlib
import io
import os
import pty
import re
import signal
import subprocess
import sys

import pytest
from rich.console import Console

from farm import events
from farm.cli.bars import frame
from farm.cli.tally import Tally
from tests.harness.building import FARM

COLOUR = re.compile(rb"\x1b\[(?:\d+;)*(?:3\d|9\d)[;m]")


@contextlib.contextmanager
def on_a_terminal(*arguments, **environment):
    """Yields the process, and a function that reads its stderr up to some text, or else to the end."""
    ours, theirs = pty.openpty()
    inherited = {name: value for name, value in os.environ.items() if name not in ("CI", "NO_COLOR")}
    environment = {**inherited, "TERM": "xterm-256color", "COLUMNS": "120", **environment}

    def read(until=None):
        seen = b""
        with contextlib.suppress(OSError):  # How a terminal says that its other end is closed.
            while until is None or until not in seen:
                seen += os.read(ours, 65536)
        return seen

    with subprocess.Popen(
        [FARM, *arguments],
        stdout=subprocess.PIPE,
        stderr=theirs,
        env=environment,
        # A shell's background job ignores Ctrl-C, and so would its children.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        os.close(theirs)
        try:
            yield process, read
        finally:
            process.kill()
            os.close(ours)


def test_a_terminal_gets_bars_and_the_summary_stays_on_stdout(cli, ray_address):
    with on_a_terminal("build", "model.onnx", "--dim", "batch=2", "--address", ray_address) as (
        process,
        read,
    ):
        drawn = read()
        assert process.wait() == 0
        assert b"1 shard compiled, 0 from the cache" in process.stdout.read()
    assert b"0/1 shard" in drawn
    assert b"model: compile " in drawn
    assert COLOUR.search(drawn)
    assert b"[1/1]" not in drawn


def test_ctrl_c_ends_a_build_quietly_and_no_color_is_honoured(cli, built, ray_address):
    before = (built / "bundle.json").read_bytes()
    arguments = ("build", "model.onnx", "--dim", "batch=3,4,5", "--address", ray_address)
    with on_a_terminal(*arguments, NO_COLOR="1") as (process, read):
        drawn = read(until=b"model: compile ")
        process.send_signal(signal.SIGINT)
        drawn += read()
        assert process.wait() == 130
    assert b"Traceback" not in drawn
    assert not COLOUR.search(drawn)
    assert (built / "bundle.json").read_bytes() == before


def test_a_closed_pipe_changes_neither_the_build_nor_its_status(cli, built, tmp_path):
    (tmp_path / "jobs.yaml").write_text(
        "{defaults: {model: model.onnx, dims: {batch: 1}}, jobs: [name: a, name: b]}"
    )
    gone, pipe = os.pipe()
    os.close(gone)
    assert subprocess.run([FARM, "build", "jobs.yaml"], stdout=pipe, stderr=pipe).returncode == 0
    assert (tmp_path / "build/b/bundle.json").exists()
    listed = subprocess.run([FARM, "targets"], stdout=pipe, stderr=subprocess.PIPE)
    assert (listed.returncode, listed.stderr) == (0, b"")
    os.close(pipe)


@pytest.mark.parametrize(
    ("arguments", "also"),
    [("--help", {"pydantic", "asyncio"}), ("build model.onnx --dim batch=1", set())],
)
def test_heavy_modules_wait_until_they_are_needed(cli, built, arguments, also):
    cli("build", "model.onnx", "--dim", "batch=1")
    ran = subprocess.run([sys.executable, "-X", "importtime", FARM, *arguments.split()], capture_output=True)
    assert ran.returncode == 0
    imported = {line.split()[-1] for line in ran.stderr.decode().splitlines()}
    assert "typer" in imported
    assert not imported & {"rich", "ray", "onnx", "onnxruntime", "huggingface_hub", *also}


@pytest.mark.parametrize(("width", "height"), [(120, 50), (80, 24), (40, 8), (12, 3)])
def test_a_frame_fits_the_terminal_with_a_thousand_jobs_and_slots(width, height):
    tally = Tally()
    tally.count(events.BuildStarted(1000))
    for number in range(1000):
        job = f"[red]:x:\x1b[2J\n{number}" + "long" * 50
        for event in (events.JobStarted(job, 1), events.ShardsFound(job, 3)):
            tally.count(event)
        tally.count(events.TaskStarted(job, f"host/{number}", "compile"))
    console = Console(file=io.StringIO(), width=width, height=height, color_system=None)
    console.print(frame(tally, width, height))
    drawn = console.file.getvalue()
    assert len(drawn.splitlines()) < height
    assert max(map(len, drawn.splitlines())) <= width
    assert "\x1b" not in drawn
    if width >= 80:
        assert r"[red]:x:\x1b[2J" in drawn
        assert "990 more jobs and 990 more busy slots" in drawn
