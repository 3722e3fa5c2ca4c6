"""A short tour of every instance's edges, sized for compute-sanitizer (`make sanitize`)."""

import pytest
import torch

from expert_blocks import Block
from helpers import every_instance, every_pair_of_teams, make_case

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("m", "n", "k", "dtype", "options"),
    [
        (3, 24, 4300, BF16, {}),  # the rings wrap around
        (1, 8500, 8, BF16, {"group_size": -1}),  # a persistent CTA takes several tiles
        (37, 73, 1061, FP16, {"group_size": 64, "scale_dtype": FP16, "zeros": torch.int8, "bias": FP16}),
        (9, 24, 1056, BF16, {"group_size": 32, "scale_dtype": FP32, "zeros": FP32, "act_order": True, "bias": FP32}),
        (1, 1, 8, BF16, {"scale_dtype": FP16, "bias": BF16}),
        (5, 40, 2500, FP16, {"scheme": "w8a16", "group_size": 64, "zeros": torch.int8}),
        (5, 41, 2500, BF16, {"scheme": "w4a8-fp8", "bias": BF16}),
        (2, 24, 300, FP16, {"scheme": "w4a8-int8"}),
        (41, 40, 1280, FP16, {"scheme": "w4a8-fp8", "group_size": 64, "zeros": torch.int8, "act_order": True}),
        (18, 24, 700, BF16, {"scheme": "w4a8-int8", "zeros": torch.int8}),
        (5, 136, 2500, BF16, {"scheme": "fp8-block", "bias": BF16}),
        (35, 33, 300, FP16, {"scheme": "fp8-tensor"}),
        (3, 41, 2500, BF16, {"scheme": "w8a8-int8", "symmetric_activations": False}),
        (5, 41, 4300, BF16, {"scheme": "mxfp4", "bias": BF16}),
        (37, 73, 1061, FP16, {"scheme": "nvfp4"}),
    ],
)
def test_edges(m, n, k, dtype, options):
    case = make_case(n, k, "cuda", **options)
    x = torch.randn(m, k, device="cuda", dtype=dtype)
    case.check_each(x, every_instance)


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", ["w4a16", "w4a8-int8", "fp8-block", "fp8-channel"])
def test_two_teams_share_an_odd_count_of_steps(scheme):
    case = make_case(72, 2400, "cuda", bias=BF16, scheme=scheme)
    case.check_each(torch.randn(11, 2400, device="cuda", dtype=BF16), every_pair_of_teams)


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", ["w4a16", "w4a8-int8", "fp8-block"])
def test_an_sm_takes_tile_after_tile(scheme):
    """On Hopper, that fills an outbox again. Elsewhere, a CTA meets the shared memory that the last one left."""
    case = make_case(26504, 16, "cuda", scheme=scheme)
    x = torch.randn(3, 16, device="cuda", dtype=BF16)
    gpu, shape = case.layer._target()
    kernels = [kernel for kernel in case.layer._kernels_by_name().values() if kernel.uses_outbox or not gpu.hopper]
    assert any(kernel.tiles(shape, 3) > gpu.sm_count for kernel in kernels)
    for kernel in kernels:
        case.layer.force_kernel(kernel.name)
        case.check(x, label=kernel.name)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("scheme", "gate"),
    [
        ("w4a16", {}),
        ("w4a8-int8", {"order": "ungated"}),
        ("fp8-block", {"weighs_inputs": True}),
        ("fp8-tensor", {}),
        ("mxfp4", {}),
        ("nvfp4", {}),
    ],
)
def test_edges_of_experts(scheme, gate):
    block = Block.random(scheme, 3, 203 if gate else 200, 77, "cuda", gate, bias=FP32)
    x, index, factors = block.routing(11, 3)
    index[::3, 1], index[1::3, 2] = -1, 3
    for names in block.every_kernel(
        lambda kernels: [*kernels[::16], *(one for one in kernels if one.tokens == 192)][:12]
    ):
        block.check(x, index, factors, label=names)
        block.check(x[:1], index[:1], factors[:1], label=names)  # which is not sorted
