"""Share slots among jobs, with more for the older ones."""


def scheduling_ranges(jobs: int, slots: int, min_slots_per_job: int = 1) -> list[range]:
    """The slots that each job prefers, oldest job first. The ranges cover all slots, and may overlap."""
    return [scheduling_range(job, jobs, slots, min_slots_per_job) for job in range(jobs)]


def scheduling_range(job: int, jobs: int, slots: int, min_slots_per_job: int) -> range:
    """That of the job which has `job` older ones. Neither end of it lies before the same end of theirs."""
    weight, total_weight = jobs - job, jobs * (jobs + 1) // 2
    weight_before = total_weight - weight * (weight + 1) // 2
    share_rounded_up = -(-slots * weight // total_weight)
    width = min(max(share_rounded_up, min_slots_per_job, 1), slots)
    start = min(slots * weight_before // total_weight, slots - width)
    return range(start, start + width)
