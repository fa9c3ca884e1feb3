import pytest

from workers.profiling.attribution import by_cluster, shares_of_time
from workers.profiling.recording import Dispatch

EXECUTABLES = {1: {"a", "setup"}, 2: {"b"}, 3: {"c"}}


def dispatch(executable=1, submission=0, start=0.0, end=0.0):
    return Dispatch("k", executable, submission, start, end, 0.0)


def submissions(executables, pieces, kernels):
    call = [dispatch(executable, number) for number, executable in enumerate(executables)]
    return [[each.submission for each in ran] for ran in by_cluster(call, pieces, kernels, EXECUTABLES)]


def test_clusters_in_a_row_share_their_pieces_submissions():
    kernels = {"A": ["a"], "B": ["b"]}
    assert submissions([1, 2, 2, 2, 2, 1], "ABBA", kernels) == [[0], [1, 2], [3, 4], [5]]


def test_a_piece_that_only_moves_data_does_not_break_a_row():
    kernels = {"A": ["a"], "M": []}
    assert submissions([1, 1], "AMA", kernels) == [[0], [], [1]]


def test_a_piece_whose_kernels_did_not_run_gets_nothing():
    kernels = {"A": ["a"], "B": ["b"], "C": ["c"]}
    assert submissions([1, 3], "ABC", kernels) == [[0], [], [1]]


def test_a_submission_that_started_early_stays_with_its_cluster():
    call = [dispatch(2, 1), dispatch(1, 0), dispatch(3, 2)]
    ran = by_cluster(call, "ABC", {"A": ["a"], "B": ["b"], "C": ["c"]}, EXECUTABLES)
    assert ran == [[call[1]], [call[0]], [call[2]]]


def test_a_bundle_that_lists_no_kernels_goes_by_order():
    assert submissions([1, 2, 1], "ABA", {"A": None, "B": None}) == [[0], [1], [2]]


def test_kernels_side_by_side_share_the_time_and_gaps_count_for_none():
    dispatches = [dispatch(start=0, end=4), dispatch(start=2, end=6), dispatch(start=9, end=10)]
    assert shares_of_time(dispatches) == pytest.approx([3, 3, 1])
