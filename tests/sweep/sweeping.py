"""Takes cases to their outcomes, in as few compiles as their failures allow."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Literal

from tests.sweep.case import Case
from tests.sweep.judging import expected_of, judge
from tests.sweep.packs import Bench, NoKernelError, NotCompiledError, RunError, prepared

PACK = 40


@dataclass(frozen=True)
class Outcome:
    case: Case
    status: Literal["right", "wrong", "refused", "rejected", "invalid"]
    """Refused by the farm and rejected by IREE both mean a fallback. Invalid is what onnxruntime does not run."""
    detail: str = ""
    limits: frozenset = frozenset()


def sweep(cases, folder, *, by_op=False, kernels=True, target="host"):
    """Yields an outcome for each case. With `by_op`, a change to one op leaves the others' packs as they were."""
    groups = defaultdict(list)
    for case in cases:
        groups[case.op if by_op else "", case.opset].append(case)
    bench = Bench(folder, target)
    try:
        for group in groups.values():
            ready = []
            for case in group:
                if (expected := expected_of(case)) is None:
                    yield Outcome(case, "invalid")
                elif isinstance(model := prepared(case), str):
                    yield Outcome(case, "refused", model)
                else:
                    ready.append((case, model, expected))
            for start in range(0, len(ready), PACK):
                yield from _settled(bench, ready[start : start + PACK], kernels)
    finally:
        bench.close()


def _settled(bench, pack, kernels):
    cases, models, expected = zip(*pack, strict=True)
    failures = []
    for rung in bench.rungs(models, kernels=kernels):
        try:
            results = bench.results(cases, models, expected, rung)
        except NoKernelError:
            continue
        except (NotCompiledError, RunError) as failure:
            failures.append(failure)
            in_lowering = "'torch." in str(failure) and not rung.kernels  # which no flag changes
            if len(pack) > 1 or isinstance(failure, RunError) or in_lowering:
                break
            continue
        for case, got, want in zip(cases, results, expected, strict=True):
            found = judge(case, got, want)
            yield Outcome(case, "wrong" if found.wrong else "right", found.wrong, found.limits)
        return
    if len(pack) == 1:
        is_wrong = isinstance(failures[-1], RunError)
        yield Outcome(cases[0], "wrong" if is_wrong else "rejected", str(failures[-1 if is_wrong else 0]))
        return
    if blamed := getattr(failures[0], "blamed", None):
        parts = [[pack[number]] for number in sorted(blamed)]
        parts.append([each for number, each in enumerate(pack) if number not in blamed])
    else:
        parts = [pack[: len(pack) // 2], pack[len(pack) // 2 :]]
    for part in filter(None, parts):
        yield from _settled(bench, part, kernels)
