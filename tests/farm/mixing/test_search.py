"""The search on made-up costs, which is the only way to try bfloat16 on a CPU that lacks it."""

import itertools
import math
import random

import pytest

from farm.mixing.search import MOST_ROUNDS, Load, fastest_mix, frontier, seconds_of, single


class World:
    """Blocks whose squared errors add. `bend` makes them add otherwise."""

    def __init__(self, times, loads, *, base=0.0, margin=1.1, bend=lambda load, mix: load):
        self.times, self.loads, self.base, self.margin, self.bend = times, loads, base, margin, bend
        self.measured, self.probed = [], []

    @classmethod
    def drawn(cls, seed, blocks=6, **more):
        rng = random.Random(seed)
        budget = rng.uniform(0.02, 1.5) * blocks
        times, loads = [], []
        for _ in range(blocks):
            exact, load = rng.choice([1.0, 1.0, rng.uniform(0.1, 3)]), rng.lognormvariate(0, 1) / budget
            offered = {"bf16": (rng.uniform(0.5, 1.05), load / 12), "int8": (rng.uniform(0.3, 0.6), load)}
            offered = {name: each for name, each in offered.items() if rng.random() < 0.85}
            times.append({"exact": exact} | {name: exact * share for name, (share, _) in offered.items()})
            loads.append({"exact": 0.0} | {name: own for name, (_, own) in offered.items()})
        return cls(times, loads, **more)

    def load(self, mix):
        load = self.bend(self.base + sum(own[each] for own, each in zip(self.loads, mix, strict=True)), mix)
        return Load(load, load * self.margin)

    def search(self):
        def noting(noted):
            return lambda mixes: noted.extend(mixes) or list(map(self.load, mixes))

        return fastest_mix(self.times, noting(self.measured), noting(self.probed))

    def unmixed(self):
        return [single(self.times, each) for each in ("exact", "bf16", "int8")]


def alike(count, load, **more):
    times = [{"exact": 1.0, "bf16": 0.6, "int8": 0.35}] * count
    return World(times, [{"exact": 0.0, "bf16": load / 16, "int8": load}] * count, **more)


@pytest.mark.parametrize("base", [0.0, 0.4])
def test_where_squares_add_it_finds_the_best_of_all_mixes(base):
    for seed in range(150):
        world = World.drawn(seed, base=base)
        fitting = [mix for mix in itertools.product(*world.times) if world.load(mix).bound <= 1]
        best = min(seconds_of(world.times, mix) for mix in fitting)
        chosen = world.search()
        assert world.load(chosen).worst <= 1
        assert seconds_of(world.times, chosen) <= best * 1.005, seed


@pytest.mark.parametrize(
    "bend",
    [
        lambda load, mix: load * random.Random(str(mix)).lognormvariate(0, 0.5),
        lambda load, mix: load * (len(mix) - mix.count("exact")),
        lambda load, mix: math.sqrt(load),
        lambda load, mix: math.inf if load > 0.5 else 0.0,
    ],
    ids=["noisy", "compounding", "saturating", "an integer result"],
)
def test_however_errors_add_it_chooses_only_what_it_has_seen_fit_and_from_few_runs(bend):
    mixed = 0
    for seed in range(100):
        world = World.drawn(seed, blocks=12, bend=bend)
        chosen, unmixed = world.search(), world.unmixed()
        assert chosen == unmixed[0] or (chosen in world.measured and world.load(chosen).worst <= 1)
        assert chosen in unmixed or world.load(chosen).bound <= 1
        for rival in (mix for mix in unmixed if world.load(mix).worst <= 1):
            assert seconds_of(world.times, chosen) <= seconds_of(world.times, rival)
        assert len(set(world.measured)) == len(world.measured) <= 3 + 2 * MOST_ROUNDS
        assert len(world.probed) <= 1 + 2 * 12
        mixed += chosen not in unmixed
    assert mixed > 60


def test_bfloat16_takes_the_blocks_that_int8_has_no_room_for():
    chosen = alike(12, 0.2).search()
    assert (chosen.count("int8"), chosen.count("bf16")) == (4, 8)


def test_a_wide_budget_takes_no_run_of_single_blocks():
    world = alike(12, 0.01)
    assert world.search() == ("int8",) * 12 and world.probed == [("exact",) * 12]


def test_one_precision_that_passes_loses_only_to_a_wide_margin():
    assert alike(4, 0.24, margin=1.2).search() == ("int8",) * 4
    assert alike(4, 0.24, margin=2).search().count("int8") == 1


def test_where_exact_misses_the_gates_nothing_more_is_tried():
    world = alike(12, 0.01, base=2)
    assert world.search() == ("exact",) * 12 and len(world.measured + world.probed) == 3


def test_a_precision_that_gains_nothing_is_not_taken():
    times = [{"exact": 1.0, "int8": 1.2}, {"exact": 0.0, "int8": 0.0}, {"exact": 1.0, "int8": 0.5}]
    assert World(times, [{"exact": 0.0, "int8": 0.0}] * 3).search() == ("exact", "exact", "int8")


def test_the_knapsack_stays_small_for_a_deep_model():
    world = World.drawn(0, blocks=60)
    found = frontier(world.times, world.loads)
    assert 100 < len(found) <= 20 * 60 + 1
    assert all(a.load < b.load and a.seconds > b.seconds for a, b in itertools.pairwise(found))
