"""What is particular to FP4 weights. The tests over every scheme have the rest."""

import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from helpers import E4M3, FP4_SCHEMES, SCHEMES, every_instance, fp4_case, fp4_weight, make_case, random_fp4
from qlinear import QuantLinear
from qlinear.kernels.layout import unpack
from qlinear.layers import merged

BF16, FP16, E8M0 = torch.bfloat16, torch.float16, torch.float8_e8m0fnu
both_schemes = pytest.mark.parametrize("scheme", FP4_SCHEMES)


def every_code(n, k, device):
    return ((torch.arange(n)[:, None] + torch.arange(k)) % 16).to(device, torch.uint8)


def test_every_code_times_every_e4m3_scale_is_exact(device, dtype):
    scales = (torch.arange(127)[:, None] + 37 * torch.arange(16)).remainder(127).to(device, torch.uint8).view(E4M3)
    case = fp4_case("nvfp4", every_code(127, 256, device), scales)
    for kernel in every_instance(case.layer):
        assert torch.equal(case.layer(torch.eye(256, device=device, dtype=dtype)).T.double(), case.weight), kernel


@pytest.mark.parametrize(("dtype", "gain", "largest"), [(BF16, 1, range(30, 253)), (FP16, 2**4, range(125, 136))])
def test_every_code_times_e8m0_scales_24_binades_apart_is_exact(device, dtype, gain, largest):
    drops = torch.tensor([0, 1, 2, 7, 13, 20, 23, 24])
    scales = torch.stack([top - drops.roll(top) for top in largest]).to(device, torch.uint8)
    case = fp4_case("mxfp4", every_code(len(scales), 256, device), scales)
    x = torch.eye(256, device=device, dtype=dtype) * gain
    assert dtype in case.layer.packed.kernel_dtypes()
    for kernel in every_instance(case.layer):
        assert torch.equal(case.layer(x), case.exact(x).to(dtype)), kernel


@pytest.mark.parametrize(
    ("exponents", "fused"),
    [
        ((127, 103), (BF16, FP16)),
        ((120, 0), (BF16, FP16)),  # as tools mark a group of zeros
        ((127, 102), (BF16,)),
        ((140, 60), (BF16,)),
        ((200, 127), ()),
        ((252, 0), (FP16,)),
    ],
)
def test_the_whole_range_of_e8m0_survives(device, dtype, exponents, fused):
    values = every_code(16, 64, device)
    case = fp4_case("mxfp4", values, torch.tensor([exponents] * 16, dtype=torch.uint8, device=device))
    assert case.layer.packed.kernel_dtypes() == fused
    x = torch.eye(64, device=device, dtype=dtype)[32:] * 2**14  # which meets only the smaller scale
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert torch.allclose(case.layer(x).double(), case.exact(x).to(dtype).double(), rtol=0, atol=2**-100)
    is_fused = device == "cpu" or dtype in fused
    assert (case.layer.kernel_for(x) != "reference") == is_fused
    assert sum("MXFP4 scales spans" in str(one.message) for one in caught) == (not is_fused)


@pytest.mark.parametrize(("global_scale", "x_size"), [(1.0003, 2**-4), (1e-9, 2**14), (3e3, 2**-14)])
def test_the_global_scale_rounds_no_weight(device, dtype, global_scale, x_size):
    values, scales, _ = random_fp4("nvfp4", 48, 256, device)
    case = fp4_case("nvfp4", values, scales, float(torch.tensor(global_scale)))
    x = torch.randint(-3, 4, (5, 256), device=device).to(dtype) * x_size
    exact, info = case.exact(x), torch.finfo(dtype)
    for kernel in every_instance(case.layer):
        bound = exact.abs() * (info.eps / 2) + exact.abs().max() * 2**-20 + info.tiny * info.eps
        assert ((case.layer(x) - exact).abs() <= bound).all(), kernel


@given(st.sampled_from(FP4_SCHEMES), st.integers(1, 70), st.integers(1, 300))
def test_packing_loses_no_bit(scheme, n, k):
    values, scales, *rest = random_fp4(scheme, n, k, "cpu")
    if scheme == "mxfp4":
        scales = torch.randint_like(scales, 253)
    layer = fp4_case(scheme, values, scales, *rest).layer
    back = unpack(layer.packed)
    assert torch.equal(back.values, values) and torch.equal(back.scales.view(torch.uint8), scales.view(torch.uint8))
    assert torch.equal(layer.dequantize().double(), fp4_weight(values, scales, *rest))


@both_schemes
def test_the_bits_lie_where_the_docs_say(scheme):
    values, scales, *rest = random_fp4(scheme, 16, 128, "cpu")
    layer, size = fp4_case(scheme, values, scales, *rest).layer, SCHEMES[scheme][2]
    halves, records = layer.codes.flatten().view(torch.uint16).tolist(), layer.groups.flatten().tolist()
    stored = scales.view(torch.uint8).int()
    stored = stored + 254 - stored.amax(1, keepdim=True) if scheme == "mxfp4" else stored
    for c in range(16):
        for k in range(128):
            lane, register = 4 * (c // 2) + k % 8 // 2, c % 2 + 2 * (k % 16 // 8)
            half = halves[256 * (k // 64) + 8 * lane + 2 * (k % 64 // 16) + k % 2]
            sign, magnitude = (15, 12, 14, 13)[register], (6, 3, 0, 9)[register]
            assert (half >> sign & 1) << 3 | half >> magnitude & 7 == values[c, k]
            assert records[32 * (k // size // 2) + 2 * c + k // size % 2] == stored[c, k // size]


@pytest.mark.parametrize(("scheme", "bits"), [("mxfp4", 4.25), ("nvfp4", 4.5)])
def test_scales_stay_one_byte(scheme, bits):
    layer = make_case(256, 1024, "cpu", scheme=scheme).layer
    assert sum(one.nbytes for one in layer.buffers()) - layer.header.nbytes == 256 * (1024 * bits / 8 + 4)


@both_schemes
def test_scales_may_come_as_bytes_or_as_wider_floats(scheme):
    values, scales, *_ = random_fp4(scheme, 16, 64, "cpu")
    own = scales.view(E8M0 if scheme == "mxfp4" else E4M3)
    for given_as in (own, own.view(torch.uint8), own.float(), own.bfloat16()):
        layer = QuantLinear.from_quantized(values, given_as, scheme=scheme)
        assert torch.equal(layer.dequantize().double(), fp4_weight(values, scales)) and layer.weight.dtype == BF16


def bytes_of(value, groups):
    return torch.full((4, groups), value, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("scheme", "changes", "cause"),
    [
        ("mxfp4", {"scales": bytes_of(255, 2).view(E8M0)}, "NaN"),
        ("nvfp4", {"scales": bytes_of(0x7F, 4).view(E4M3)}, "NaN"),
        ("nvfp4", {"scales": bytes_of(0xB8, 4).view(E4M3)}, "negative scales"),
        ("mxfp4", {"scales": torch.full((4, 2), 0.3)}, "never rounded"),
        ("mxfp4", {"scales": bytes_of(254, 2), "values": every_code(4, 64, "cpu")}, "range of float32"),
        ("mxfp4", {"scales": bytes_of(127, 4)}, r"scales must be \[4, 2\]"),
        ("nvfp4", {"values": bytes_of(0x21, 64)}, "Unpack packed codes"),
        ("nvfp4", {"values": torch.ones(4, 64, dtype=torch.int8)}, "per uint8 element"),
        ("nvfp4", {"zeros": torch.zeros(4, 4)}, "neither zeros nor g_idx"),
        ("nvfp4", {"group_size": 32}, "always has a group_size of 16"),
        ("nvfp4", {"input_scale": 1.0}, "takes no input_scale"),
        ("mxfp4", {"global_scale": 2.0}, "only nvfp4 has one"),
        ("nvfp4", {"global_scale": torch.ones(3)}, "one for each of 4 rows"),
        *(("nvfp4", {"global_scale": bad}, "positive and finite") for bad in (0.0, -1.0, torch.nan, torch.inf)),
    ],
)
def test_bad_tensors_are_refused(scheme, changes, cause):
    values, scales, *_ = random_fp4(scheme, 4, 64, "cpu")
    with pytest.raises((TypeError, ValueError), match=cause):
        QuantLinear.from_quantized(**{"values": values, "scales": scales, "scheme": scheme} | changes)


@both_schemes
def test_merged_layers_keep_their_own_scales(device, scheme):
    cases = [
        fp4_case(scheme, *random_fp4(scheme, n, 160, device, size)) for n, size in ((64, 1), (16, 0.003), (21, 0.1))
    ]
    layers, x = [case.layer for case in cases], torch.randn(7, 160, device=device, dtype=BF16)
    assert merged.obstacle(layers) is None
    whole = merged.merge(layers)
    for kernel in every_instance(whole):
        for case, y in zip(cases, whole(x).split([64, 16, 21], 1), strict=True):
            case.check(x, y, kernel)
            case.check(x)
