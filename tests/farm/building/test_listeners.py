"""A listener's exception reaches the caller, from wherever its event is sent."""

import pytest

import farm
from farm import events
from tests.harness.fake_worker import FakeWorker, fails

MODEL = "g (float[2] x) => (float[2] y) { y = Neg(x) }"


@pytest.mark.parametrize("kind", events.Event.__args__, ids=lambda kind: kind.__name__)
@pytest.mark.parametrize("error", [ValueError, SystemExit])
def test_a_listener_that_raises_ends_the_build_with_its_exception(lab, kind, error):
    heard = []

    def listener(event):
        heard.append(event)
        if isinstance(event, kind):
            raise error("from the listener")

    # Every node of this answer falls back, so that the build can reach its end with nothing to link.
    with (
        FakeWorker(lambda _: fails("refused")).in_place() as ray,
        pytest.raises(error, match="from the listener"),
    ):
        farm.build(lab.save(MODEL), output=lab.output, cache=lab.cache, listener=listener)
    assert [isinstance(event, kind) for event in heard].index(True) == len(heard) - 1
    assert ray.closed or kind is events.BuildStarted
    assert not any(lab.output.glob(".farm/building-*"))
