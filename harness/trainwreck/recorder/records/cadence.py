"""The steps at which the general records are written: the first four, and then each power of two."""

FIRST_STEPS = 4
WIDEST_GAP = 2048


def is_a_milestone(step: int) -> bool:
    return step % WIDEST_GAP == 0 or (FIRST_STEPS < step < WIDEST_GAP and step.bit_count() == 1)


def is_sampled(nth_step: int, step: int) -> bool:
    """Later ones go by the step's own number, so that a resumed run is sampled where a straight one is."""
    return nth_step <= FIRST_STEPS or is_a_milestone(step)


def is_sampled_or_next(nth_step: int, step: int) -> bool:
    """The state and the calls are written a step later too, which shows what the update and the scheduler did."""
    return is_sampled(nth_step, step) or is_a_milestone(step - 1)


def steps_to_the_next(nth_step: int, step: int) -> int:
    if nth_step < FIRST_STEPS:
        return 1
    return min(max(2 ** step.bit_length(), 2 * FIRST_STEPS), (step // WIDEST_GAP + 1) * WIDEST_GAP) - step
