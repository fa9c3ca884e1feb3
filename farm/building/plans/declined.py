"""How a planning ends that was wanted only for its first cut."""


class PlanDeclined(Exception):  # noqa: N818
    """Whoever asked for a plan did not accept its cut. Nothing of it was compiled."""
