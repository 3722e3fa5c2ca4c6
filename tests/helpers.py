"""Random layers, and a float64 oracle that shares no code with the package."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from qlinear import QuantLinear
from qlinear.kernels import ops

E4M3 = torch.float8_e4m3fn
# (weights, rows and columns that share a scale, activations and what shares their scale), as the design has them.
SCHEMES = {
    "w4a16": ("int4", 1, 128, None, None),
    "w8a16": ("int8", 1, 128, None, None),
    "w4a8-fp8": ("int4", 1, 128, "e4m3", "token"),
    "w4a8-int8": ("int4", 1, 128, "int8", "token"),
    "fp8-block": ("e4m3", 128, 128, "e4m3", "group"),
    "fp8-channel": ("e4m3", 1, -1, "e4m3", "token"),
    "fp8-tensor": ("e4m3", -1, -1, "e4m3", "tensor"),
    "w8a8-int8": ("int8", 1, -1, "int8", "token"),
    "mxfp4": ("e2m1", 1, 32, None, None),
    "nvfp4": ("e2m1", 1, 16, None, None),
}
FP4_SCHEMES = ["mxfp4", "nvfp4"]
E2M1 = [sign * size for sign in (1, -1) for size in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)]
A8_SCHEMES = [name for name, scheme in SCHEMES.items() if scheme[3]]


def runs_weight_only(scheme, device):
    return SCHEMES[scheme][3] == "e4m3" and str(device) != "cpu" and not ops.describe_gpu(0).fp8


def fake_quantize(x, kind, scope, input_scale=None, input_zero=0, symmetric_activations=True):
    """What x is worth once quantized, in float64. The codes come from float32 arithmetic, as the design says."""

    def run(part):
        levels = torch.tensor(448.0 if kind == "e4m3" else 127.0 if symmetric_activations else 255.0).to(x.device)
        zero = input_zero
        if input_scale is not None:
            scale = torch.tensor([input_scale], device=x.device)
        elif symmetric_activations:
            scale = (part.abs().max() if scope == "tensor" else part.abs().amax(-1, keepdim=True)) / levels
        else:
            least, most = part.amin(-1, keepdim=True).clamp(max=0), part.amax(-1, keepdim=True).clamp(min=0)
            scale = (most - least) / levels
            zero = (-least / scale).nan_to_num().round() - 128
        scaled = torch.where(scale == 0, 0, part / scale)
        codes = scaled.clamp(-448, 448).to(E4M3) if kind == "e4m3" else (scaled + zero).round().clamp(-128, 127)
        return (codes.double() - zero) * scale.double()

    if x.numel() == 0:
        return x.double()
    return torch.cat([run(part) for part in x.float().split(128 if scope == "group" else x.shape[-1], -1)], -1)


def check_product(y, left, right, bias, label="", unit=None):
    """Every element of y is within what rounding the weights and the output to y's dtype explains."""
    check_within(y, *product_and_bound(left, right, bias, y.dtype, unit), label)


def product_and_bound(left, right, bias, dtype, unit=None):
    exact = left @ right.T + bias
    # A rounded weight is off by at most `unit`, and by 0.43 of that as a standard deviation.
    # So 3 units of the terms' norm is a true bound up to K = 9, and seven deviations beyond.
    info = torch.finfo(dtype)
    unit = unit or max(info.eps / 2, 2**-19)
    terms = (left.square() @ right.square().T).sqrt()
    return exact, unit * (exact.abs() + 3 * terms) + info.tiny * info.eps


def check_within(y, exact, bound, label):
    assert y.shape == exact.shape
    excess = (y.double() - exact).abs() / bound
    wrong = ~(excess <= 1)
    assert not wrong.any(), f"{label}: {wrong.sum()} wrong of {list(y.shape)}, {excess.max():.3g} times the bound"


@dataclass
class Case:
    layer: QuantLinear
    weight: torch.Tensor  # float64 [N, K]
    bias: torch.Tensor  # float64 [N]
    seen: Callable  # from x to the float64 activations that the scheme multiplies

    def exact(self, x):
        return self.seen(x) @ self.weight.T + self.bias

    def check(self, x, y=None, label=""):
        y = self.layer(x) if y is None else y
        assert y.dtype == x.dtype
        check_product(y, self.seen(x), self.weight, self.bias, label)

    def check_each(self, x, forcing):
        """For every kernel that `forcing` forces, with the oracle worked out once."""
        expected = product_and_bound(self.seen(x), self.weight, self.bias, x.dtype)
        for kernel in forcing(self.layer):
            y = self.layer(x)
            assert y.dtype == x.dtype
            check_within(y, *expected, kernel)


def fp4_weight(values, scales, global_scale=None):
    """In float64. `scales` are e4m3, or e8m0 as bytes."""
    is_mx = scales.dtype == torch.uint8
    powers = torch.tensor([2.0**i for i in range(-127, 129)], dtype=torch.float64)  # a GPU's pow is not exact
    steps = powers.to(scales.device)[scales.long()] if is_mx else scales.double() * (global_scale or 1.0)
    table = torch.tensor(E2M1, dtype=torch.float64, device=values.device)
    return table[values.long()] * steps.repeat_interleave(32 if is_mx else 16, 1)[:, : values.shape[1]]


def random_fp4(scheme, n, k, device, size=2**-7):
    """Codes, scales that differ widely by row and by group, and nvfp4's global scale. Weights are near 4 * size."""
    values = torch.randint(16, (n, k), dtype=torch.uint8, device=device)
    exponents = torch.rand(n, -(-k // SCHEMES[scheme][2]), device=device) * 3 + torch.rand(n, 1, device=device) * 2 - 2
    if scheme == "mxfp4":
        return values, (exponents + math.log2(size) + 127).round().to(torch.uint8)
    global_scale = 2.0 ** round(math.log2(size)) * int(torch.randint(33, 128, ())) / 2**12  # so few bits round nothing
    return values, (2**exponents * size / global_scale).clamp(max=448).to(E4M3), global_scale


def fp4_case(scheme, values, scales, global_scale=None, bias=None):
    layer = QuantLinear.from_quantized(values, scales, None, bias, scheme, global_scale=global_scale)
    weight = fp4_weight(values, scales, global_scale)
    return Case(layer, weight, weight.new_zeros(len(weight)) if bias is None else bias.double(), torch.Tensor.double)


def make_case(
    n, k, device, group_size=None, scale_dtype=torch.bfloat16, zeros=None, act_order=False, bias=None, scales=None,
    scheme="w4a16", **activation_options,
):  # fmt: skip
    """`zeros` and `bias` are dtypes, or None for none. `scales(shape)` replaces the random, signed scales.

    FP4 has none of these choices but the bias.
    """
    if scheme in FP4_SCHEMES:
        return fp4_case(scheme, *random_fp4(scheme, n, k, device), bias=bias and torch.randn(n, device=device).to(bias))
    weights, rows, columns, activations, scope = SCHEMES[scheme]
    columns = columns if group_size is None else group_size
    rows, columns = n if rows == -1 else rows, k if columns == -1 else columns
    shape, limit = (-(-n // rows), -(-k // columns)), 8 if weights == "int4" else 128
    if weights == "e4m3":
        values = (torch.randn(n, k, device=device) * 74).clamp(-448, 448).to(E4M3)
    else:
        values = torch.randint(-limit, limit, (n, k), dtype=torch.int8, device=device)
    signs = torch.randint(0, 2, shape, device=device) * 2 - 1
    magnitudes = torch.rand(shape, device=device) / 64 + 1 / 256 if scales is None else scales(shape).to(device)
    stored_scales = (magnitudes * signs * (8 / limit)).to(scale_dtype)
    if zeros is not None:
        zeros = ((torch.rand(shape, device=device) * 2 - 1) * limit).to(zeros)
    if bias is not None:
        bias = torch.randn(n, device=device).to(bias)
    g_idx = (torch.randperm(k, device=device) if act_order else torch.arange(k, device=device)) // columns
    options = {"group_size": group_size, "g_idx": g_idx if act_order else None} | activation_options
    layer = QuantLinear.from_quantized(values, stored_scales, zeros, bias, scheme, **options)

    weight = values.double() - (0 if zeros is None else zeros.double()[:, g_idx])
    weight *= stored_scales.double()[torch.arange(n, device=device) // rows][:, g_idx]

    def seen(x):
        if activations is None or runs_weight_only(scheme, device):
            return x.double()
        return fake_quantize(x, activations, scope, **activation_options)

    return Case(layer, weight, weight.new_zeros(n) if bias is None else bias.double(), seen)


def activations(*shape, device, dtype):
    """Random x whose largest element is in its last row, so that batches that end there share a per-tensor scale."""
    x = torch.randn(*shape, device=device, dtype=dtype).clamp_(-5, 5)
    x.view(-1)[-1:] = 5.5
    return x


def constant_layer(n, k, code, scales, device, scheme="w4a16", **options):
    """Every code is `code`, and every row has the same `scales`: one, or one for each 128 columns."""
    values = torch.full((n, k), code, device=device).to(E4M3 if SCHEMES[scheme][0] == "e4m3" else torch.int8)
    rows = {1: n, -1: 1, 128: -(-n // 128)}[SCHEMES[scheme][1]]
    group_size = -1 if len(scales) == 1 else 128
    return QuantLinear.from_quantized(
        values, scales.to(device).expand(rows, -1), scheme=scheme, group_size=group_size, **options
    )


def every_kernel(layer):
    """Forces each kernel in turn, after the heuristic's own choice."""
    yield from _forcing(layer, layer.available_kernels())


def every_instance(layer):
    """As every_kernel, but only the first and last launch shape of each compiled instance."""
    by_instance = {}
    for name, kernel in layer._kernels_by_name().items():
        by_instance.setdefault(kernel.instance, []).append(name)
    ends = dict.fromkeys(name for names in by_instance.values() for name in (names[0], names[-1]))
    yield from _forcing(layer, [*ends, *_others(layer)])


def every_pair_of_teams(layer):
    """For each instance, with two teams of its fewest warps: in one CTA, and in the largest cluster."""
    kernels = [kernel for kernel in layer._kernels_by_name().values() if kernel.teams == 2 and kernel.warps == 4]
    ends = {(kernel.instance, kernel.splits > 1): kernel.name for kernel in kernels}
    yield from _forcing(layer, ends.values())


def every_family(layer):
    """As every_kernel, but one launch shape of each family: its smallest tile, with K split as far as it goes."""
    by_family = {}
    for kernel in layer._kernels_by_name().values():
        by_family.setdefault(kernel.instance.family, []).append(kernel)
    names = [max(kernels, key=lambda kernel: kernel.splits).name for kernels in by_family.values()]
    yield from _forcing(layer, [*names, *_others(layer)])


def _others(layer):
    """The CPU's kernels, or the way through torch's product."""
    return [name for name in layer.available_kernels() if name not in layer._kernels_by_name()]


def _forcing(layer, names):
    for name in [None, *names]:
        layer.force_kernel(name)
        yield name
    layer.force_kernel(None)
