import functools
from qlinear.kernels.catalog import Gpu, Kernel, Shape, usable_kernels

@functools.cache
def choose_kernels(gpu: Gpu, shape: Shape) -> tuple[tuple[int, Kernel], ...]:
    return ((1, next(usable_kernels(gpu, shape))),)
