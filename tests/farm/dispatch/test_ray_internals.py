"""Ray's private parts are used only on the releases that they are known to fit."""

import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest

from farm import FarmError
from farm.dispatch.ray_internals import RELEASES, require_known_release


@pytest.mark.parametrize("release", ["2.6.1", "2.62.0", "3.0.0.dev0"])
def test_an_unknown_release_is_refused_by_name(monkeypatch, release):
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(__version__=release))
    with pytest.raises(FarmError, match=f"and {release} is installed"):
        require_known_release()


def test_the_project_allows_only_the_known_releases():
    needs = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"][
        "dependencies"
    ]
    assert (RELEASES, [each for each in needs if each.startswith("ray")]) == (
        ("2.60", "2.61"),
        ["ray>=2.60.1,<2.62"],
    )
