"""Compares timings fairly on a machine whose speed drifts."""

from collections.abc import Callable, Sequence
from statistics import median


def medians_in_turns(timers: Sequence[Callable[[], float]], turns: int) -> list[float]:
    """Each timer's median. They take turns, so that a slow spell falls on all of them."""
    rounds = [[timer() for timer in timers] for _ in range(turns)]
    return [median(times) for times in zip(*rounds, strict=True)]
