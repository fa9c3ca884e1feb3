"""The protocol by which a node is replaced."""

import pytest

from workers.iree_backend.kernels.writing.views import UnfitError
from workers.iree_backend.ways.entry import Entry
from workers.iree_backend.ways.generated import Iree
from workers.iree_backend.ways.rewrites import Composite, Rewrite


def unfit(_site):
    raise UnfitError("too wide")


def test_the_first_way_of_the_kind_that_fits_gives_the_result():
    ways = (
        Rewrite(unfit),
        Rewrite(str.upper, unless=lambda _: "too long"),
        Rewrite(str.title),
        Rewrite(str.lower),
    )
    assert Entry(Iree(), *ways).attempt(Rewrite, "a site") == "A Site"


def test_if_none_fits_each_gives_its_reason():
    entry = Entry(Rewrite(unfit), Rewrite(str.upper, unless=lambda _: "too long"), Iree())
    with pytest.raises(UnfitError, match=r"^too wide; too long$"):
        entry.attempt(Rewrite, "a site")


def test_a_composite_is_a_rewrite_but_not_the_reverse():
    assert Entry(Composite(str.upper)).attempt(Rewrite, "a site") == "A SITE"
    with pytest.raises(UnfitError, match="no way of this kind"):
        Entry(Rewrite(str.upper)).attempt(Composite, "a site")
