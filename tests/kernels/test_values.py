"""Every kernel against float64, element by element."""

import pytest
import torch

from helpers import activations, constant_layer, every_instance, every_kernel, make_case

BF16, FP16, FP32, INT8 = torch.bfloat16, torch.float16, torch.float32, torch.int8


@pytest.mark.parametrize("act_order", [False, True], ids=["plain", "act-order"])
@pytest.mark.parametrize("zeros", [None, INT8, BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("scale_dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("group_size", [32, 64, 128, 256, -1])
def test_every_weight_option(device, dtype, group_size, scale_dtype, zeros, act_order):
    case = make_case(88, 576, device, group_size, scale_dtype, zeros, act_order, bias=scale_dtype)
    x = torch.randn(19, 576, device=device, dtype=dtype)
    case.check_each(x, every_instance)


@pytest.mark.parametrize(
    ("group_size", "scale_dtype", "zeros", "act_order"),
    [
        (32, BF16, None, True),
        (32, FP32, INT8, False),
        (64, FP16, None, False),
        (64, BF16, INT8, True),
        (128, FP32, None, True),
        (128, FP16, INT8, False),
        (256, BF16, None, False),
        (-1, FP16, None, False),
        (-1, BF16, INT8, False),
    ],
    ids=str,
)
@pytest.mark.parametrize("scheme", ["w8a16", "w4a8-fp8", "w4a8-int8"])
def test_weight_options_of_the_other_integer_schemes(device, dtype, scheme, group_size, scale_dtype, zeros, act_order):
    case = make_case(88, 576, device, group_size, scale_dtype, zeros, act_order, bias=scale_dtype, scheme=scheme)
    x = torch.randn(19, 576, device=device, dtype=dtype)
    case.check_each(x, every_instance)


@pytest.mark.gpu
@pytest.mark.parametrize(("m", "n", "k"), [(7, 272, 4224), (523, 528, 1152)])
def test_every_launch_shape_of_every_scheme(scheme, m, n, k):
    case = make_case(n, k, "cuda", scale_dtype=FP32, bias=FP32, scheme=scheme)
    x = torch.randn(m, k, device="cuda", dtype=FP16)
    case.check_each(x, every_kernel)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"group_size": 32, "zeros": FP32, "scale_dtype": FP32}], ids=["lean", "fat"])
@pytest.mark.parametrize(("m", "n", "k"), [(1, 272, 4224), (7, 40, 1024), (45, 600, 2304), (523, 528, 1152)])
def test_every_launch_shape_is_exact_on_small_integers(dtype, options, m, n, k):
    case = make_case(n, k, "cuda", scales=lambda shape: 2.0 ** torch.randint(-6, -3, shape), **options)
    x = torch.randint(-3, 4, (m, k), device="cuda").to(dtype)
    for kernel in every_kernel(case.layer):
        if options:  # float zeros make the weights inexact
            case.check(x, label=kernel)
        else:
            assert torch.equal(case.layer(x), case.exact(x).to(dtype)), kernel


@pytest.mark.parametrize(
    ("scheme", "zeros"), [("w4a16", None), ("w4a16", INT8), ("w4a16", FP32), ("w8a16", None), ("w8a16", INT8)], ids=str
)
@pytest.mark.parametrize("scale_dtype", [BF16, FP16, FP32], ids=str)
def test_each_weight_is_rounded_once_from_the_stored_scale(device, dtype, scale_dtype, scheme, zeros):
    case = make_case(64, 256, device, 64, scale_dtype, zeros, scheme=scheme)
    gain = 2**14  # keeps the outputs clear of fp16's subnormals, where they would be rounded a second time
    identity = torch.eye(256, device=device, dtype=dtype) * gain
    # Half a unit in the last place, and a little for the float32 arithmetic before it.
    bound = 2.0 ** case.weight.abs().log2().floor() * torch.finfo(dtype).eps / 2 * (1 + 2**-5)
    for kernel in every_instance(case.layer):
        assert ((case.layer(identity).T.double() / gain - case.weight).abs() <= bound).all(), kernel


def test_every_m_up_to_130(device, dtype, scheme):
    case = make_case(256, 256, device, bias=dtype, scheme=scheme)
    x = activations(130, 256, device=device, dtype=dtype)
    for kernel in every_instance(case.layer):
        outputs = [case.layer(x[-m:]) for m in range(1, 131)]
        case.check(torch.cat([x[-m:] for m in range(1, 131)]), torch.cat(outputs), kernel)


@pytest.mark.parametrize(
    ("n", "k", "group_size"),
    [(64, 10944, 64), (64, 7392, -1), (128, 200, 128), (72, 256, 128), (1, 1, 32), (3, 5, -1), (1001, 131, 32)],
)
@pytest.mark.parametrize("m", [1, 200])
def test_awkward_sizes(device, dtype, m, n, k, group_size):
    case = make_case(n, k, device, group_size, zeros=INT8, bias=dtype)
    x = torch.randn(m, k, device=device, dtype=dtype)
    case.check_each(x, every_instance)
    assert case.layer.codes.nbytes <= (n + 15) * (k + 127) / 2


@pytest.mark.parametrize(("n", "k"), [(64, 7392), (128, 200), (72, 256), (1, 1), (1001, 131), (576, 256), (256, 576)])
def test_awkward_sizes_and_ragged_blocks_of_every_scheme(device, scheme, n, k):
    case = make_case(n, k, device, bias=FP16, scheme=scheme)
    for m in (1, 200):
        x = torch.randn(m, k, device=device, dtype=FP16)
        case.check_each(x, every_instance)


@pytest.mark.gpu
@pytest.mark.parametrize("k", [136, 1160], ids=["faster than the stores", "slower"])
def test_every_cta_takes_tile_after_tile(scheme, k):
    case = make_case(8456, k, "cuda", bias=BF16, scheme=scheme)
    x = torch.randn(1401, k, device="cuda", dtype=BF16)
    case.check_each(x, every_instance)


@pytest.mark.gpu
def test_a_last_wave_that_splits_k(scheme):
    layer = make_case(256, 1160, "cuda", scheme=scheme).layer
    sms, cases = layer._target()[0].sm_count, {}
    for name, kernel in layer._kernels_by_name().items():
        if kernel.last_wave_splits > 1:
            n = 16 * kernel.strips * (sms // 2 + 3) - 8
            case = cases[n] = cases.get(n) or make_case(n, 1160, "cuda", bias=BF16, scheme=scheme)
            case.layer.force_kernel(name)
            case.check(torch.randn(2 * kernel.tokens - 3, 1160, device="cuda", dtype=BF16), label=name)
    if not cases:
        pytest.skip("needs the sm_90a code")


@pytest.mark.parametrize("scheme", ["w4a16", "w4a8-int8", "w4a8-fp8"])
@pytest.mark.parametrize(("m", "k"), [(1, 4608), (3, 1061), (16, 8200), (6, 96), (19, 1064)])
@pytest.mark.filterwarnings("ignore:qlinear. g_idx makes uneven")
def test_act_order_which_a_quantizer_follows_itself(device, scheme, m, k):
    case = make_case(72, k, device, 32 if k < 128 else 128, act_order=True, scheme=scheme)
    x = torch.full((m, k + 8), torch.nan, device=device, dtype=BF16)[:, :k].normal_()
    case.check_each(x, every_instance)


@pytest.mark.gpu
@pytest.mark.parametrize(("first", "stride"), [(0, 264), (8, 272), (16, 272)])
def test_large_inputs_whose_rows_straddle_sectors(first, stride):
    case = make_case(2048, 256, "cuda")
    x = torch.full((80, stride), torch.nan, device="cuda", dtype=BF16)[:, first : first + 256]
    case.check(x.normal_())


@pytest.mark.parametrize("scheme", ["w4a16", "w4a8-int8", "w4a8-fp8"])
@pytest.mark.parametrize(("m", "k"), [(5, 4608), (17, 4608), (40, 32768), (40, 33280), (40, 4604), (2203, 512)])
def test_act_order_with_few_many_long_and_unaligned_rows(device, scheme, m, k):
    case = make_case(16, k, device, act_order=True, scheme=scheme)
    case.check(torch.randn(m, k + 8, device=device, dtype=BF16)[:, :k])


@pytest.mark.gpu
@pytest.mark.parametrize(("n", "k"), [(576, 1536), (4096, 4096), (18944, 3584), (5120, 13824)])
def test_the_heuristic_at_model_sizes(scheme, n, k):
    dtype = BF16
    case = make_case(n, k, "cuda", scale_dtype=FP16, bias=dtype, scheme=scheme)
    for m in (1, 3, 8, 9, 16, 17, 33, 64, 100, 129, 256, 300, 1025, 2500):
        case.check(torch.randn(m, k, device="cuda", dtype=dtype), label=case.layer.kernel_for(m))


@pytest.mark.gpu
@pytest.mark.parametrize(("m", "n"), [(32769, 65536), (70000, 128), (2**24 + 3, 16)])
def test_huge_sizes(variant, m, n):
    if torch.cuda.mem_get_info()[1] < 20 * 2**30:
        pytest.skip("needs 20 GiB of GPU memory")
    case = make_case(n, 128, "cuda", **variant)
    x = activations(m, 128, device="cuda", dtype=BF16)
    rows = [0, m // 2, m - 2, m - 1]
    for kernel in every_instance(case.layer):
        case.check(x[rows], case.layer(x)[rows], kernel)
    del x
    torch.cuda.empty_cache()


def test_the_scales_dtype_does_not_change_the_output(device, dtype, float_scaled):
    x = torch.randn(40, 256, device=device, dtype=dtype)
    layers = [
        constant_layer(64, 256, -5, torch.full((2,), 2**-7, dtype=kind), device, float_scaled)
        for kind in (FP32, BF16, FP16)
    ]
    for kernel, *_ in zip(*map(every_instance, layers), strict=True):
        assert torch.equal(layers[0](x), layers[1](x)) and torch.equal(layers[0](x), layers[2](x)), kernel


def test_negative_scales(device, dtype, float_scaled):
    layer = constant_layer(128, 256, 1, torch.tensor([0.5, -0.25], dtype=dtype), device, float_scaled)
    for kernel in every_instance(layer):
        assert (layer(torch.ones(3, 256, device=device, dtype=dtype)) == 32).all(), kernel


@pytest.mark.parametrize("m", [1, 200])
def test_bias_order(device, dtype, float_scaled, m):
    bias = torch.arange(128, device=device, dtype=dtype)
    layer = constant_layer(128, 256, 3, torch.ones(2), device, float_scaled, bias=bias)
    for kernel in every_instance(layer):
        assert (layer(torch.zeros(m, 256, device=device, dtype=dtype)) == bias).all(), kernel


def test_sums_may_pass_the_fp16_range(device, float_scaled):
    layer = constant_layer(32, 4096, 7, torch.tensor([2**-10], dtype=FP16), device, float_scaled)
    for kernel in every_instance(layer):
        assert (layer(torch.full((2, 4096), 16, device=device, dtype=FP16)) == 448).all(), kernel


def test_bf16_never_passes_through_fp16(device, float_scaled):
    layer = constant_layer(32, 128, 1, torch.tensor([0.5], dtype=FP16), device, float_scaled)
    x = torch.zeros(2, 128, device=device, dtype=BF16)
    x[:, 5] = 2**17
    for kernel in every_instance(layer):
        assert (layer(x) == 65536).all(), kernel


@pytest.mark.parametrize("zeros", [None, INT8, FP32], ids=str)
@pytest.mark.parametrize(
    ("dtype", "scale_dtype", "scale", "x_size"),
    [
        (FP16, FP32, 1e-9, 1e4),  # the weights alone would be zero in fp16
        (FP16, BF16, 1e5, 1e-4),  # or infinite
        (FP16, FP16, 2e4, 1e-3),
        (FP16, FP16, 1e-6, 1e2),
        (BF16, BF16, 1e-25, 1e20),
        (BF16, BF16, 1e20, 1e-20),
        (BF16, BF16, 1e-2, 1e-30),
        (BF16, FP32, 1e-25, 1e20),
    ],
)
def test_extreme_scales(device, dtype, scale_dtype, scale, x_size, zeros):
    case = make_case(48, 256, device, 128, scale_dtype, zeros, scales=lambda shape: (torch.rand(shape) + 0.5) * scale)
    x = (torch.randn(5, 256, device=device) * x_size).to(dtype)
    case.check_each(x, every_instance)


def test_a_nan_row_spoils_no_other(device, dtype, scheme):
    layer = make_case(72, 200, device, scheme=scheme).layer
    x = activations(8, 200, device=device, dtype=dtype).flip(0)
    spoiled = x.clone()
    spoiled[5:7], spoiled[7, 150] = torch.nan, torch.nan
    for kernel in every_instance(layer):
        clean = layer(x)
        layer(torch.full((300, 200), torch.nan, device=device, dtype=dtype))  # leaves NaN in any scratch memory
        y = layer(spoiled)
        assert torch.equal(y[:5], clean[:5]) and y[5:].isnan().all(), kernel
        assert layer(spoiled[:5]).isfinite().all(), kernel
