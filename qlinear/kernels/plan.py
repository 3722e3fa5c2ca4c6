"""A plan: which kernel a layer runs for each M on its GPU. It is made once, and the op looks M up in it."""

import bisect
from collections.abc import Sequence

from qlinear.kernels.catalog import Kernel

Ranges = Sequence[tuple[int, Kernel]]  # (smallest M, kernel), in rising order of M


def encode(ranges: Ranges) -> str:
    """The text that csrc/common/plan.cpp reads."""
    return "\n".join(
        f"{m} {kernel.instance.name} {kernel.warps} {kernel.splits} {kernel.residents}" for m, kernel in ranges
    )


def look_up(ranges: Ranges, m: int) -> Kernel:
    return ranges[bisect.bisect_right(ranges, max(m, 1), key=lambda entry: entry[0]) - 1][1]
