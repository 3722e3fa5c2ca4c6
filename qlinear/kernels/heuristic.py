"""Picks a kernel from the GPU, the weight's shape and M, with a small model of where the time goes."""

import functools
from collections.abc import Sequence

from qlinear.kernels import hopper_costs, plan, portable_costs
from qlinear.kernels.catalog import Gpu, usable_kernels
from qlinear.kernels.families import LOCKSTEP, Kernel, Order, Shape
from qlinear.kernels.invariance import best_order

# The choice can change just above each of these values of M. The last one's choice holds for any larger M.
BREAKPOINTS = (1, 2, 4, *range(8, 65, 8), *range(96, 513, 32), *range(576, 2049, 64), *range(2176, 8193, 128))
USUAL_BATCHES = (1, 8, 16, 32, 64, 128, 256, 512, 1024, 4096)
MOST_STEP_TOKENS = 64  # that a step's constants were fitted to


def estimate(kernel: Kernel, gpu: Gpu, shape: Shape, m: int, in_step: bool = False) -> float:
    """Microseconds for one call, alone or in a decode step of `accelerate`."""
    if not gpu.hopper or kernel.family.skeleton is LOCKSTEP:
        return portable_costs.estimate(kernel, gpu, shape, m)
    if in_step:
        return hopper_costs.estimate(kernel, gpu, shape, m, hopper_costs.STEP_COSTS, in_step=True)
    return hopper_costs.estimate(kernel, gpu, shape, m)


@functools.cache
def choose_kernels(
    gpu: Gpu, shape: Shape, in_step: bool = False, order: Order | None = None
) -> tuple[tuple[int, Kernel], ...]:
    """(smallest M, kernel) pairs, in rising order of M. With an `order`, all of them add up in it."""
    kernels = [kernel for kernel in usable_kernels(gpu, shape).values() if not order or kernel.order == order]

    def best_for(m: int) -> Kernel:
        if in_step and m > MOST_STEP_TOKENS:
            return plan.look_up(choose_kernels(gpu, shape, False, order), m)
        candidates = kernels if order else contenders(gpu, shape, m, kernels)
        return min(candidates, key=lambda kernel: estimate(kernel, gpu, shape, m, in_step))

    return plan.tabulate(BREAKPOINTS, best_for)


@functools.cache
def invariant_order(gpu: Gpu, shape: Shape) -> Order:
    return best_order(usable_kernels(gpu, shape).values(), USUAL_BATCHES, lambda one, m: estimate(one, gpu, shape, m))


def contenders(gpu: Gpu, shape: Shape, m: int, kernels: Sequence[Kernel]) -> list[Kernel]:
    """Leaves out the kernels that are too far from the work's shape to be worth estimating, or fitting to."""
    narrowest = {kernel.instance.family: kernel.tokens for kernel in sorted(kernels, key=lambda kernel: -kernel.tokens)}
    widest = max(kernel.tokens for kernel in kernels)

    def plausible(kernel: Kernel) -> bool:
        tiles = kernel.tiles(shape, m)
        if kernel.tokens >= 2 * m and kernel.tokens > narrowest[kernel.instance.family]:
            return False
        if kernel.parts > 1 and tiles > gpu.clusters[kernel.splits - 1] * kernel.residents:
            return False
        if kernel.last_wave_splits > 1 and not hopper_costs.splits_last_wave(kernel, gpu, tiles):
            return False
        rereads_weights = m > 2 * kernel.tokens and 2 * kernel.tokens < min(widest, 192)
        return not (rereads_weights and tiles > 2 * gpu.sm_count)

    return [kernel for kernel in kernels if plausible(kernel)]
