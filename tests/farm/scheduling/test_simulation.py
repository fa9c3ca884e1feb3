import pytest

from benchmarks.scheduling import POLICIES, Driver, Simulation, Task, lower_bound

JOB = [[Task(0.5, 0.5, True)], [Task(1, 1, False), Task(2, 2, False)], [Task(0.5, 0.5, True)]]


@pytest.mark.parametrize("policy", POLICIES.values())
def test_one_job_takes_its_stages_in_turn_and_the_drivers_time(policy):
    (wait,) = Simulation(policy(), [JOB], 2, Driver(for_job=0.2, for_task=0.01)).waits()
    assert wait == pytest.approx(0.5 + 2 + 0.5 + 0.2 + 3 * 0.01)


@pytest.mark.parametrize(("slots", "seconds_for_job"), [(8, 4 / 8), (1024, 0.24)])
def test_a_batch_goes_at_the_pace_of_its_slots_or_of_its_driver(slots, seconds_for_job):
    batch, driver = [JOB] * 200, Driver(for_job=0.2, for_task=0.01)
    end = Simulation(POLICIES["ranges"](), batch, slots, driver).waits()[-1]
    assert lower_bound(batch, slots, driver) == pytest.approx(200 * seconds_for_job)
    assert 1 <= end / (200 * seconds_for_job) < 1.15
