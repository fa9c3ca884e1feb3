"""Share slots among jobs, with more for the older ones."""


def scheduling_ranges(jobs: int, slots: int, min_slots_per_job: int = 1) -> list[range]:
    """The slots that each job prefers, oldest job first. The ranges cover all slots, and may overlap."""
    total_weight = jobs * (jobs + 1) // 2
    weight_before = 0
    ranges = []
    for weight in range(jobs, 0, -1):
        share_rounded_up = -(-slots * weight // total_weight)
        width = min(max(share_rounded_up, min_slots_per_job, 1), slots)
        start = min(slots * weight_before // total_weight, slots - width)
        ranges.append(range(start, start + width))
        weight_before += weight
    return ranges
