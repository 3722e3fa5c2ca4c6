import pytest
import torch
from torch import nn

from qlinear import QuantLinear
from qlinear.quantize import rounding

SCHEMES = pytest.mark.parametrize("scheme", ["w4a16", "w4a16-asym"])


def linear_of(weight):
    linear = nn.Linear(1, 1, bias=False)
    linear.weight = nn.Parameter(weight, requires_grad=False)
    return linear


def min_max_rounding(weight, scheme, group_size):
    def group(part):
        if scheme == "w4a16":
            scale = part.abs().amax(1, keepdim=True) / 7.5
            return (part / scale).round().clamp(-8, 7) * scale
        least = part.amin(1, keepdim=True).clamp(max=0)
        scale = (part.amax(1, keepdim=True).clamp(min=0) - least) / 15
        zero = (least / scale).round()
        return ((part / scale).round() - zero).clamp(0, 15).add(zero) * scale

    return torch.cat([group(part) for part in weight.split(weight.shape[1] if group_size == -1 else group_size, 1)], 1)


@SCHEMES
@pytest.mark.parametrize("group_size", [32, 64, 128, -1])
@pytest.mark.parametrize("kind", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_error_is_below_min_max_rounding(device, scheme, group_size, kind):
    weight = (torch.randn(64, 576, device=device) * 0.02).to(kind)
    original = weight.clone()
    error = (QuantLinear.from_float(linear_of(weight), scheme, group_size=group_size).dequantize() - weight).norm()
    assert error < (min_max_rounding(weight.float(), scheme, group_size) - weight).norm()
    assert torch.equal(weight, original)


@SCHEMES
def test_weights_on_a_grid_come_back_exactly(scheme):
    codes = torch.randint(-8, 8, (8, 256))
    codes[:, ::128], codes[:, 1::128] = -8, 7
    weight = (codes + (scheme == "w4a16-asym") * 3) / 32
    assert torch.equal(QuantLinear.from_float(linear_of(weight), scheme).dequantize(), weight)


@SCHEMES
@pytest.mark.parametrize(("kind", "size"), [(torch.float32, 1e-9), (torch.float32, -1e30), (torch.float16, 2e-7)])
def test_degenerate_weights_stay_finite_and_zeros_stay_zero(scheme, kind, size):
    lone, flat = torch.zeros(256, 256, dtype=kind), torch.full((256, 256), size, dtype=kind)
    lone[3, 200] = size
    for weight in (lone, flat):
        result = QuantLinear.from_float(linear_of(weight), scheme).dequantize()
        torch.testing.assert_close(result, weight.float(), rtol=2**-8, atol=0)


@pytest.mark.parametrize(
    ("scheme", "error"),
    [("w8a16", 0.007), ("w8a8-int8", 0.009), ("fp8-block", 0.028), ("fp8-channel", 0.028), ("fp8-tensor", 0.028)],
)
def test_8_bit_weights_lose_only_their_rounding(device, scheme, error):
    """int8 steps are absmax / 127, and err by step / sqrt(12); e4m3 keeps four bits, and errs by 2.7%."""
    weight = torch.randn(200, 576, device=device)
    weight[:128, :128] = 0
    result = QuantLinear.from_float(linear_of(weight), scheme).dequantize()
    assert (result - weight).norm() < error * weight.norm() and not result[:128, :128].any()


@pytest.mark.parametrize("scheme", ["w4a16-asym", "fp8-block", "fp8-tensor"])
def test_chunking_does_not_change_the_result(monkeypatch, scheme):
    linear = nn.Linear(200, 37)
    whole = QuantLinear.from_float(linear, scheme).dequantize()
    monkeypatch.setattr(rounding, "CHUNK_ELEMENTS", 1000)
    assert torch.equal(QuantLinear.from_float(linear, scheme).dequantize(), whole)


@pytest.mark.parametrize(
    ("module", "error", "message"),
    [
        (linear_of(torch.tensor([[1.0, torch.nan]])), ValueError, "NaN"),
        (linear_of(torch.ones(2, 2, dtype=torch.int8)), TypeError, "from_quantized"),
        (nn.Linear(2, 2, device="meta"), ValueError, "meta device"),
        (nn.LazyLinear(2), ValueError, "not initialized"),
        (nn.Embedding(2, 2), TypeError, "expected an nn.Linear"),
    ],
)
def test_unfit_modules_are_refused_by_cause(module, error, message):
    with pytest.raises(error, match=message):
        QuantLinear.from_float(module)
