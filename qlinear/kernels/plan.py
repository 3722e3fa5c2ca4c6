"""A plan: which kernel a layer runs for each M on its GPU. It is made once, and the op looks M up in it."""

import bisect
from collections.abc import Callable, Sequence

from qlinear.kernels.catalog import Gpu
from qlinear.kernels.families import Kernel
from qlinear.kernels.layout import Layout
from qlinear.number_types import Number

Ranges = Sequence[tuple[int, Kernel]]  # (smallest M, kernel), in rising order of M


def tabulate(breakpoints: Sequence[int], best_for: Callable[[int], Kernel]) -> tuple[tuple[int, Kernel], ...]:
    """Each breakpoint's kernel serves from just above the one before, and the last one's for any larger M."""
    ranges: list[tuple[int, Kernel]] = []
    for below, m in zip((0, *breakpoints), breakpoints, strict=False):
        best = best_for(m)
        if not ranges or ranges[-1][1] != best:
            ranges.append((below + 1, best))
    return tuple(ranges)


def encode(ranges: Ranges) -> str:
    """The text that csrc/common/plan.cpp reads. One line, since Inductor quotes it in comments."""
    return ";".join(" ".join(map(str, (m, kernel.instance.name, *kernel[1:]))) for m, kernel in ranges)


def look_up(ranges: Ranges, m: int) -> Kernel:
    return ranges[bisect.bisect_right(ranges, max(m, 1), key=lambda entry: entry[0]) - 1][1]


def notice(gpu: Gpu, layout: Layout) -> str | None:
    """What a user should be told about running this layer on this GPU."""
    if gpu.fp8 or layout.inputs is not Number.E4M3:
        return None
    remedy = "a CPU computes the scheme itself" if gpu.capability < (8, 9) else "reinstall with QLINEAR_ARCHS unset"
    return (
        "qlinear: FP8 activations need an Ada GPU or a newer one, and a build for it. Here the layer runs weight-only, "
        f"on 16-bit activations, so its results differ slightly from the scheme's; {remedy}."
    )
