import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qlinear.kernels import plan
from qlinear.kernels.catalog import Gpu, Shape, usable_kernels
from qlinear.kernels.heuristic import choose_kernels
from qlinear.kernels.instances import INSTANCES

H100 = Gpu(132, 232448, True, (132, 66, 39, 30, 22, 17, 15, 15))
GPUS = [
    H100,
    Gpu(16, 232448, True, (16, 8, 5, 4, 3, 2, 2, 0)),  # a slice of one
    Gpu(108, 166912, False, (108, 0, 0, 0, 0, 0, 0, 0)),  # A100
    Gpu(128, 101376, False, (128, 0, 0, 0, 0, 0, 0, 0)),  # RTX 4090
]
LLAMA_O_PROJ = Shape(strips=256, steps=32, block_bytes=1056)


@settings(max_examples=40)
@given(st.sampled_from(GPUS), st.integers(1, 16000), st.integers(1, 500), st.sampled_from([1056, 1072, 1536]))
def test_every_m_gets_a_kernel_that_fits(gpu, strips, steps, block_bytes):
    shape = Shape(strips, steps, block_bytes)
    ranges = choose_kernels(gpu, shape)
    assert ranges[0][0] == 1
    assert all(a[0] < b[0] and a[1] != b[1] for a, b in itertools.pairwise(ranges))
    for _, kernel in ranges:
        assert gpu.hopper or not kernel.instance.needs_hopper
        assert kernel.splits <= steps and kernel.least_shared_bytes(shape, 10**6) <= gpu.shared_bytes


def test_every_instance_can_be_forced_on_hopper():
    assert {kernel.instance for kernel in usable_kernels(H100, LLAMA_O_PROJ).values()} == set(INSTANCES)


@pytest.mark.parametrize(("m", "family"), [(0, "stream"), (1, "stream"), (64, "wgmma"), (10**6, "wgmma")])
def test_decode_streams_and_prefill_uses_wgmma(m, family):
    assert plan.look_up(choose_kernels(H100, LLAMA_O_PROJ), m).instance.family == family


def test_a_narrow_layer_splits_k_to_fill_the_gpu():
    assert plan.look_up(choose_kernels(H100, Shape(32, 128, 1056)), 64).splits >= 4


def test_a_plan_is_looked_up_by_its_ranges():
    kernels = usable_kernels(H100, LLAMA_O_PROJ)
    small, large = kernels["stream-32x8-w8"], kernels["wgmma-128x128-k2-solo"]
    ranges = [(1, small), (9, large)]
    assert [plan.look_up(ranges, m) for m in (8, 9)] == [small, large]
    assert plan.encode(ranges) == "1 stream_32x8 8 1 2\n9 wgmma_128 8 2 1"
