"""FP8 weights on 16-bit activations, and the way through torch's product that weight-only layers have."""

import pytest
import torch

from helpers import Case, activations, every_instance, fp4_case, make_case, random_fp4
from qlinear import QuantLinear
from qlinear.kernels.expansion import fits_fp16

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
gpu = pytest.mark.gpu


def weight_only(case):
    layer = case.layer
    packed = layer.packed._replace(layout=layer.packed.layout._replace(input_type=0, scope=0))
    return Case(QuantLinear(packed, layer.scheme, layer.bias, BF16), case.weight, case.bias, torch.Tensor.double)


@pytest.mark.parametrize("scheme", ["fp8-block", "fp8-channel", "fp8-tensor"])
@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 1), (37, 73, 1061), (200, 1001, 131), (523, 528, 1152)])
def test_fp8_weights_on_every_kernel(device, dtype, scheme, m, n, k):
    case = weight_only(make_case(n, k, device, bias=dtype, scheme=scheme))
    x = activations(m, k, device=device, dtype=dtype)
    case.check_each(x, every_instance)


@gpu
@pytest.mark.parametrize(
    ("global_scale", "dtype", "expands"), [(0.25, BF16, True), (0.3, BF16, False), (0.25, FP16, False)]
)
def test_fp4_is_expanded_only_where_that_is_exact(global_scale, dtype, expands):
    case = fp4_case("nvfp4", *random_fp4("nvfp4", 40, 256, "cuda")[:2], float(torch.tensor(global_scale)))
    case.layer.force_kernel("expanded")
    x = torch.randn(9, 256, device="cuda", dtype=dtype)
    assert (case.layer.kernel_for(x) == "expanded") == expands
    case.check(x)


@gpu
@pytest.mark.parametrize(
    ("dtype", "scale", "bias", "expands"),
    [
        (BF16, 1e-9, BF16, True),
        (FP16, 1e-2, FP16, True),
        (FP16, 1e-9, None, False),  # its weights would be zero
        (FP16, 1e4, None, False),  # or infinite
        (BF16, 1e-2, FP32, False),  # the product would round the bias first
    ],
)
def test_only_what_it_computes_rightly_is_expanded(dtype, scale, bias, expands):
    case = make_case(48, 256, "cuda", scale_dtype=FP32, bias=bias, scales=lambda shape: torch.full(shape, scale))
    case.layer.force_kernel("expanded")
    x = (torch.randn(9, 256, device="cuda") * min(1e4, 0.1 / scale)).to(dtype)
    assert (case.layer.kernel_for(x) == "expanded") == expands
    case.check(x)


@gpu
@pytest.mark.parametrize("bias", [None, BF16])
def test_a_large_weight_is_expanded_in_bounded_memory(bias):
    case = make_case(20008, 8200, "cuda", bias=bias)
    case.layer.force_kernel("expanded")
    x = torch.randn(40, 8200, device="cuda", dtype=BF16)
    case.check(x)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    y = case.layer(x)
    assert torch.cuda.max_memory_allocated() - before - 2 * y.nbytes <= 130 * 2**20


@pytest.mark.parametrize("scheme", ["w4a16", "w8a16", "fp8-block", "fp8-channel", "fp8-tensor"])
@pytest.mark.parametrize(("size", "fits"), [(1.0, True), (1e-4, False), (1e7, False)])
def test_one_channel_outside_fp16s_range_is_noticed(scheme, size, fits):
    linear = torch.nn.Linear(300, 200)
    linear.weight.data[150] *= size
    found = fits_fp16(QuantLinear.from_float(linear, scheme).packed)
    assert found == fits
