"""A bad set-up is an error, and the farm's own bug a warning. Neither is cached as the compiler's verdict."""

import shlex

import pytest
import yaml

import farm
from tests.harness.building import Lab
from tests.harness.faults import FEEDS, chain, report_in
from workers.iree_backend.mlir.tools import stock_compiler


def script(folder, text, mode=0o755):
    (folder / "compile").write_text(text)
    (folder / "compile").chmod(mode)
    return str(folder / "compile")


def entries(lab):
    return sorted(path.parts[-3] for path in lab.cache.glob("*/*/*") if path.is_file())


@pytest.mark.parametrize(
    ("flag", "said"),
    [
        ("--iree-bogus", "Unknown command line argument '--iree-bogus'"),
        ("--iree-opt-level=O9", "O9"),
        ("--version", "wrote no module"),
        ("--iree-codegen-tuning-spec-path=/no/such/spec.mlir", "/no/such/spec.mlir, which does not exist"),
        ("--iree-codegen-tuning-spec-path=spec.mlir", "needs an absolute path"),
        ("--iree-codegen-tuning-spec-path=spec", "nothing can be compiled"),
    ],
)
def test_flags_that_can_compile_nothing_are_an_error(lab, flag, said):
    with pytest.raises(farm.UsageError, match=said):
        lab.build(chain(lab.folder, "model", "Relu"), compiler_flags=[flag])
    assert not entries(lab) and not (lab.output / "model").exists()


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("#!/bin/sh\necho no licence; exit 1", "no licence"),
        ("#!/bin/sh\nkill -SEGV $$", "signal 11"),
        ("#!/bin/sh\nexec /no/such/iree-compile", "not found"),
        ("#!/no/such/shell", "No such file"),
        ("not a program", "Exec format error"),
    ],
)
def test_a_compiler_that_can_compile_nothing_is_an_error(lab, text, said):
    with pytest.raises(farm.UsageError, match=f"nothing can be compiled with compiler=.*{said}"):
        lab.build(chain(lab.folder, "model", "Relu"), compiler=script(lab.folder, text))
    assert not entries(lab)


def run_jobs(lab, **options_by_job):
    model = str(chain(lab.folder, "model", "Relu"))
    jobs = [
        {"name": name, "model": model, "options": {"min_cluster_size": 1, **options}}
        for name, options in options_by_job.items()
    ]
    (lab.folder / "jobs.yaml").write_text(yaml.safe_dump({"jobs": jobs}))
    return lab.command(lab.folder / "jobs.yaml", "-q")


def test_a_bad_set_up_fails_only_its_own_job(lab):
    done = run_jobs(
        lab,
        unexecutable={"compiler": script(lab.folder, "#!/bin/sh", 0o644)},
        bogus={"compiler_flags": ["--iree-bogus"]},
        sound={},
    )
    assert done.returncode == 1 and "refused" not in done.stderr
    assert "is not executable" in done.stderr and "--iree-bogus" in done.stderr
    assert [job.status for job in report_in(lab.output).jobs] == ["failed", "failed", "ok"]


def test_a_set_up_that_is_bad_in_every_job_exits_with_2(lab):
    missing = {"compiler": "/no/such/compiler"}
    done = run_jobs(lab, first=missing, second=missing)
    assert done.returncode == 2 and "/no/such/compiler" in done.stderr


def test_any_name_will_do_for_tmpdir(tmp_path):
    name = 'it\'s a $(very) "odd"; name'
    (tmp_path / name).mkdir()
    moved = f"import os, tempfile; os.environ['TMPDIR'] = tempfile.tempdir = {str(tmp_path / name)!r}"
    built = Lab(tmp_path, prelude=moved).build(chain(tmp_path, "model", "Relu"))
    assert (built.variant.fallback_nodes, built.variant.shards[0].attempts) == (0, ())
    assert not any((tmp_path / name).iterdir())


def test_a_machine_whose_own_compiler_is_broken_is_refused(tmp_path):
    lab = Lab(tmp_path, prelude="import os; os.environ['IREE_LLVM_EMBEDDED_LINKER_PATH'] = '/bin/false'")
    (job,) = lab.build(chain(tmp_path, "model", "Relu")).report.jobs
    assert "is refused: its iree-compile can compile nothing" in job.error
    assert not entries(lab)


def test_a_worker_whose_files_differ_from_the_keys_compiles_nothing(lab):
    compiler = script(lab.folder, f'#!/bin/sh\necho "#" >> "$0"\nexec {shlex.quote(stock_compiler())} "$@"\n')
    with pytest.raises(farm.UsageError, match="differs from the driver's"):
        lab.build(chain(lab.folder, "model", "Relu", "Tanh", "Neg"), compiler=compiler, max_cluster_size=1)


# Each op's shard meets another fault, so that one worker and one build try them all.
_FAULTS = """
import time
from workers.check.checker import Checker
from workers.iree_backend import lower
from workers.iree_backend.compile import compiler
from workers.tasks import compile_step, shard_task

ops = set()

def plant(owner, name, op, fault):
    real = getattr(owner, name)
    setattr(owner, name, lambda *arguments: fault() if op in ops else real(*arguments))

def throw(error):
    raise error

def note_ops(request, *settings, real=shard_task.ShardTask):
    ops.clear()
    ops.update(node.op_type for node in compile_step.open_shard(request.shard)[0].graph)
    return real(request, *settings)

shard_task.ShardTask = note_ops
plant(compile_step, "infer", "Abs", lambda: throw(KeyError("planted")))
plant(compile_step, "lower", "Neg", lambda: throw(FileNotFoundError(2, "planted")))
plant(compile_step, "lower", "Sin", lambda: throw(MemoryError("planted")))
plant(compile_step, "lower", "Cos", lambda: throw(NotImplementedError("on purpose")))
plant(compile_step, "lower", "Sign", lambda: time.sleep(600))
plant(lower, "import_shard", "Exp", lambda: throw(KeyError("planted")))
plant(compiler, "_relocate", "Relu", lambda: throw(KeyError("planted")))
plant(Checker, "verdict", "Tanh", lambda: throw(KeyError("planted")))
"""


def test_the_farms_own_exception_on_a_worker_costs_its_node_in_that_build_only(tmp_path):
    model = chain(tmp_path, "model", "Abs", "Neg", "Sin", "Cos", "Exp", "Relu", "Tanh")
    options = {"max_cluster_size": 1, "max_retries": 0}
    built = Lab(tmp_path, prelude=_FAULTS).build(model, **options)
    built.assert_agrees(FEEDS)
    reasons = {fallback.op: fallback.reason.partition(":")[0] for fallback in built.variant.fallbacks}
    bugs = dict.fromkeys(["Abs", "Neg", "Exp", "Relu", "Tanh"], "it met a bug in compile-farm")
    assert reasons == bugs | {"Sin": "it ran out of memory", "Cos": "IREE refused it"}
    for said in ("a bug in compile-farm", "out of memory"):
        assert any(said in warning and "planted" in warning for warning in built.warnings)

    pending = farm.plan(model, options={"min_cluster_size": 1, **options}, cache=tmp_path / "cache")
    assert [fallback.op for fallback in pending.jobs[0].variants[0].fallbacks] == ["Cos"]


def test_the_time_limit_holds_for_the_farms_own_passes(tmp_path):
    built = Lab(tmp_path, prelude=_FAULTS).build(chain(tmp_path, "model", "Sign"), shard_time_limit=0.2)
    assert "shard_time_limit" in built.variant.fallbacks[0].reason
    assert any("timed out" in warning for warning in built.warnings)
