"""Keeps a plan to kernels that add up in one order, so that a row's bits do not depend on M."""

import math
from collections.abc import Callable, Iterable, Sequence

from qlinear.kernels.families import Kernel, Order


def best_order(kernels: Iterable[Kernel], sizes: Sequence[int], estimate: Callable[[Kernel, int], float]) -> Order:
    """The order that costs the least over all the `sizes`, by the geometric mean."""
    by_order: dict[Order, list[Kernel]] = {}
    for kernel in kernels:
        by_order.setdefault(kernel.order, []).append(kernel)

    def cost(alike: list[Kernel]) -> float:
        return sum(math.log(min(estimate(kernel, size) for kernel in alike)) for size in sizes)

    return min(by_order.values(), key=cost)[0].order
