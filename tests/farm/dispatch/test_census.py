from farm.dispatch.census import SECONDS_TO_BEGIN, STALL_SECONDS, Census

CORES = {"a": 4, "b": 2}


def census_of(**free):
    census = Census()
    return census, census.survey(CORES, free, [], 0)


def test_what_is_neither_free_nor_ours_is_taken():
    census, first = census_of(a=1.5, b=2)
    assert first.taken == {"a": 3, "b": 0}
    census.sent(0, "a", 0), census.sent(1, "b", 0)
    later = census.survey(CORES, {"a": 0.5, "b": 1}, [0], 1)
    assert (later.taken, later.waiting) == ({"a": 3, "b": 0}, [])


def test_a_cpu_that_was_just_left_is_not_taken_until_it_seems_so_twice():
    census, _ = census_of(a=4, b=2)
    assert [census.survey(CORES, {"a": 3, "b": 2}, [], now).taken["a"] for now in (1, 2)] == [0, 1]
    assert census.survey(CORES, {"a": 4, "b": 2}, [], 3).taken["a"] == 0


def test_a_build_that_is_alone_and_ends_tasks_faster_than_ray_counts_finds_nothing_taken():
    census, _ = census_of(a=4, b=2)
    for now in range(1, 6):
        tickets = range(4 * now, 4 * now + 4)
        for ticket in tickets:
            census.sent(ticket, "a", now)
        for ticket in tickets[1:]:
            census.ended(ticket, has_run=True)
        survey = census.survey(CORES, {"a": 0, "b": 2}, [], now)
        assert (survey.taken["a"], survey.waiting) == (0, [])
        census.ended(tickets[0], has_run=True)


def test_a_task_whose_cpu_another_program_got_first_is_found_waiting():
    census, _ = census_of(a=4, b=2)
    census.sent(0, "b", 0), census.sent(1, "b", 0)
    assert census.survey(CORES, {"a": 4, "b": 0}, [0], 1).waiting == []
    late = census.survey(CORES, {"a": 4, "b": 0}, [], SECONDS_TO_BEGIN)
    assert (late.taken, late.waiting) == ({"a": 0, "b": 1}, [1])
    assert census.survey(CORES, {"a": 4, "b": 0}, [1], SECONDS_TO_BEGIN + 1).taken["b"] == 0


def test_a_task_that_stands_in_line_is_waiting_from_the_start():
    census, _ = census_of(a=4, b=0)
    census.sent(0, "b", 0)
    survey = census.survey(CORES, {"a": 4, "b": 0}, [], 0.1)
    assert (survey.taken["b"], survey.waiting) == (2, [0])


def reasons(census, free, begun=()):
    surveys = (census.survey(CORES, free, begun, now) for now in range(1, 400))
    return [survey.stalled for survey in surveys if survey.stalled]


def test_a_stall_is_told_with_its_cause_and_seldom():
    census, _ = census_of(a=0, b=0)
    census.sent(0, "a", 0)
    first, reminder = reasons(census, {"a": 0, "b": 0})
    assert f"for {STALL_SECONDS:g} s, and 6 of its 6 CPUs are in use" in first and "for 310 s" in reminder

    census, _ = census_of(a=4, b=2)
    census.sent(0, "a", 0)
    assert "though CPUs are free" in reasons(census, {"a": 4, "b": 2})[0]


def test_a_long_task_is_no_stall_and_neither_is_having_none():
    census, _ = census_of(a=1, b=0)
    assert reasons(census, {"a": 0, "b": 0}) == []
    census.sent(0, "a", 0), census.sent(1, "b", 0)
    assert reasons(census, {"a": 0, "b": 0}, begun=[0]) == []
