"""Quantized activations: their codes, their edge cases, and the sums they feed."""

import pytest
import torch

from helpers import A8_SCHEMES, E4M3, SCHEMES, constant_layer, every_instance, make_case, runs_weight_only
from qlinear import QuantLinear

BF16, FP16 = torch.bfloat16, torch.float16
RULES = [
    *((scheme, {}) for scheme in A8_SCHEMES),
    *((scheme, {"input_scale": 0.013}) for scheme in A8_SCHEMES),
    *((scheme, {"input_scale": 0.02, "input_zero": -37}) for scheme in ("w4a8-int8", "w8a8-int8")),
    *((scheme, {"symmetric_activations": False}) for scheme in ("w4a8-int8", "w8a8-int8")),
]


@pytest.mark.parametrize(("scheme", "options"), RULES, ids=str)
def test_every_way_to_quantize(device, dtype, scheme, options):
    """One wrong code would be several times the bound. The rows differ in size, as do their groups."""
    case = make_case(72, 8500, device, bias=dtype, scheme=scheme, **options)
    for m in (3, 70):
        x = torch.randn(m, 8500, device=device) * torch.rand(m, 1, device=device) + 0.2
        x = (x * torch.linspace(0.1, 2, 8500, device=device)).to(dtype)
        case.check_each(x, every_instance)


@pytest.mark.parametrize(("scheme", "options"), RULES, ids=str)
def test_each_code_matches_a_float32_division(device, scheme, options):
    """An identity weight shows the codes themselves. bf16 values often land on ties between two."""
    oracle = make_case(256, 256, device, scheme=scheme, **options)
    values = torch.eye(256, device=device).to(E4M3 if SCHEMES[scheme][0] == "e4m3" else torch.int8)
    layer = QuantLinear.from_quantized(values, torch.ones(1, 1), scheme=scheme, group_size=-1, **options)
    x = torch.randn(1000, 256, device=device).to(BF16).to(FP16)
    for kernel in every_instance(layer):
        torch.testing.assert_close(layer(x).double(), oracle.seen(x), rtol=2**-10, atol=1e-6, msg=str(kernel))


@pytest.mark.parametrize("scheme", A8_SCHEMES)
@pytest.mark.parametrize(("m", "k"), [(2, 4104), (20, 32768), (20, 40008), (600, 72)])
def test_the_largest_value_counts_wherever_it_lies_in_a_row(device, scheme, m, k):
    """On both sides of the longest row that one CTA holds, and with more rows than survey a tensor at once."""
    case = make_case(16, k, device, scheme=scheme)
    x = torch.randn(m, k, device=device, dtype=BF16)
    x[torch.arange(m), torch.linspace(0, k - 1, m).long()] = -torch.linspace(20, 90, m).to(x)
    case.check(x)


@pytest.mark.parametrize(("scheme", "options"), [rule for rule in RULES if "input_scale" not in rule[1]], ids=str)
def test_codes_are_right_at_any_magnitude(device, scheme, options):
    case = make_case(16, 256, device, scheme=scheme, **options)
    for exponent in (-100, -50, 50, 100):
        case.check((torch.randn(200, 256, device=device) * 2.0**exponent).to(BF16), label=f"2**{exponent}")


@pytest.mark.parametrize("scheme", ["w4a8-fp8", "w4a8-int8"])
@pytest.mark.parametrize("group_size", [64, 128])
@pytest.mark.parametrize("reach", [8, 9, 127])
def test_every_code_with_every_zero_point_is_exact(device, dtype, scheme, group_size, reach):
    """Up to 8, zero points go through the 8-bit tensor cores with the codes."""
    zeros = torch.arange(-reach, reach + 1, device=device).to(torch.int8)[:, None]
    zeros = torch.cat([zeros.roll(group) for group in range(256 // group_size)], dim=1)
    values = torch.randint(-8, 8, (len(zeros), 256), dtype=torch.int8, device=device)
    options = {"scheme": scheme, "group_size": group_size, "input_scale": 1.0}
    layer = QuantLinear.from_quantized(values, torch.ones_like(zeros, dtype=dtype), zeros, **options)
    weight = values.to(dtype) - zeros.to(dtype).repeat_interleave(group_size, dim=1)
    for kernel in every_instance(layer):
        assert torch.equal(layer(torch.eye(256, device=device, dtype=dtype)).T, weight), kernel


@pytest.mark.parametrize("scheme", A8_SCHEMES)
def test_zero_and_tiny_rows_stay_finite(device, scheme):
    case = make_case(40, 256, device, bias=BF16, scheme=scheme)
    x = torch.randn(4, 256, device=device, dtype=BF16)
    x[0], x[1, :128], x[2] = 0, 0, 1e-30
    for kernel in every_instance(case.layer):
        y = case.layer(x)
        case.check(x, y, kernel)
        assert torch.equal(y[0].double(), case.bias), kernel
        assert torch.equal(case.layer(torch.zeros_like(x))[3].double(), case.bias), kernel


@pytest.mark.parametrize("scheme", A8_SCHEMES)
def test_outliers_saturate_under_a_static_scale(device, dtype, scheme):
    if runs_weight_only(scheme, device):
        pytest.skip("this GPU does not quantize to e4m3")
    layer = constant_layer(16, 128, 1, torch.ones(1), device, scheme, input_scale=1.0)
    x = torch.zeros(5, 128, device=device, dtype=dtype)
    x[:, 9] = torch.tensor([1000, -1000, torch.inf, -torch.inf, torch.nan])
    high, low = (448, -448) if SCHEMES[scheme][3] == "e4m3" else (127, -128)
    for kernel in every_instance(layer):
        y = layer(x)[:, 0]
        assert y[:4].tolist() == [high, low, high, low] and y[4].isnan(), kernel


@pytest.mark.parametrize("scheme", A8_SCHEMES)
def test_an_infinite_row_shows_and_spoils_no_other(device, scheme):
    case = make_case(40, 256, device, scheme=scheme)
    x = torch.randn(3, 256, device=device, dtype=BF16)
    x[2, 200] = torch.inf
    for kernel in every_instance(case.layer):
        y = case.layer(x)
        case.check(x[:2], y[:2], kernel)
        assert not y[2].isfinite().any(), kernel


@pytest.mark.parametrize(("m", "n", "k"), [(32, 32, 64), (1, 32, 64), (200, 256, 1024)])
def test_int8_by_int4_is_the_exact_integer_product(device, dtype, m, n, k):
    values = torch.randint(-8, 8, (n, k), dtype=torch.int8, device=device)
    layer = QuantLinear.from_quantized(values, torch.ones(n, -(-k // 128)), scheme="w4a8-int8", input_scale=1.0)
    x = torch.randint(-128, 128, (m, k), device=device).to(dtype)
    for kernel in every_instance(layer):
        assert torch.equal(layer(x), (x.double() @ values.double().T).to(dtype)), kernel


@pytest.mark.parametrize("scheme", ["fp8-block", "fp8-channel", "w4a8-fp8"])
def test_long_sums_do_not_drift(device, scheme):
    """All terms are positive, the worst case. e4m3 tensor cores truncate within a step, which costs the same small
    share of any sum; drift is a loss that grows with K."""

    def errors(k, dtype):
        linear = torch.nn.Linear(k, 64, bias=False, device=device)
        linear.weight.data.uniform_()
        layer, x = QuantLinear.from_float(linear, scheme), torch.rand(32, k, device=device, dtype=dtype)
        exact = make_case(1, k, device, scheme=scheme).seen(x) @ layer.dequantize().double().T
        return exact, {kernel: layer(x).double() - exact for kernel in every_instance(layer)}

    exact, by_kernel = errors(16384, BF16)
    for kernel, error in by_kernel.items():
        assert (error.abs() <= 2.0 ** exact.log2().floor() * torch.finfo(BF16).eps).all(), kernel
    (short, short_errors), (long, long_errors) = errors(1024, FP16), errors(16384, FP16)
    for kernel in (long_errors.keys() & short_errors.keys()) - {None} or {None}:  # unforced, K could change the family
        assert abs((long_errors[kernel] / long).mean() - (short_errors[kernel] / short).mean()) < 2**-14, kernel


def test_a_block_scale_multiplies_and_is_not_rounded(device, dtype):
    layer = constant_layer(128, 128, 1, torch.tensor([0.75]), device, "fp8-block")
    for kernel in every_instance(layer):
        assert (layer(torch.ones(2, 128, device=device, dtype=dtype)) == 96).all(), kernel


def test_every_e4m3_weight_converts_exactly(device, dtype):
    codes = torch.arange(256, dtype=torch.uint8, device=device)
    values = codes[codes & 0x7F != 0x7F].view(E4M3)[None]
    layer = QuantLinear.from_quantized(values, torch.ones(1, 1), scheme="fp8-channel", input_scale=1.0)
    for kernel in every_instance(layer):
        assert torch.equal(layer(torch.eye(254, device=device, dtype=dtype)).T, values.to(dtype)), kernel
