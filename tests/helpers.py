"""Random layers, and a float64 oracle that shares no code with the package."""

from dataclasses import dataclass

import torch

from qlinear import QuantLinear


@dataclass
class Case:
    layer: QuantLinear
    weight: torch.Tensor  # float64 [N, K]
    bias: torch.Tensor  # float64 [N]

    def exact(self, x):
        return x.double() @ self.weight.T + self.bias

    def check(self, x, y=None, label=""):
        """Every element is within what rounding the weights and the output to x's dtype explains."""
        y = self.layer(x) if y is None else y
        assert (y.shape, y.dtype) == ((*x.shape[:-1], len(self.weight)), x.dtype)
        exact = self.exact(x)
        # A rounded weight is off by at most `unit`, and by 0.43 of that as a standard deviation.
        # So 3 units of the terms' norm is a true bound up to K = 9, and seven deviations beyond.
        unit = max(torch.finfo(x.dtype).eps / 2, 2**-19)
        terms = (x.double().square() @ self.weight.square().T).sqrt()
        bound = unit * (exact.abs() + 3 * terms) + torch.finfo(x.dtype).tiny * torch.finfo(x.dtype).eps
        wrong = ~((y.double() - exact).abs() <= bound)
        assert not wrong.any(), f"{label}: {wrong.sum()} wrong of {list(y.shape)}, first at {wrong.nonzero()[0]}"


def make_case(
    n, k, device, group_size=128, scale_dtype=torch.bfloat16, zeros=None, act_order=False, bias=None, scales=None
):
    """`zeros` and `bias` are dtypes, or None for none. `scales(shape)` replaces the random, signed scales."""
    size = k if group_size == -1 else group_size
    shape = (n, -(-k // size))
    values = torch.randint(-8, 8, (n, k), dtype=torch.int8, device=device)
    signs = torch.randint(0, 2, shape, device=device) * 2 - 1
    magnitudes = (torch.rand(shape, device=device) + 0.25) / 64 if scales is None else scales(shape).to(device)
    stored_scales = (magnitudes * signs).to(scale_dtype)
    if zeros is not None:
        zeros = (torch.rand(shape, device=device) * 16 - 8).to(zeros)
    if bias is not None:
        bias = torch.randn(n, device=device).to(bias)
    g_idx = (torch.randperm(k, device=device) if act_order else torch.arange(k, device=device)) // size
    layer = QuantLinear.from_quantized(
        values, stored_scales, zeros, bias, group_size=group_size, g_idx=g_idx if act_order else None
    )
    weight = (values.double() - (0 if zeros is None else zeros.double()[:, g_idx])) * stored_scales.double()[:, g_idx]
    return Case(layer, weight, weight.new_zeros(n) if bias is None else bias.double())


def constant_layer(n, k, code, scales, device, **options):
    """Every code is `code`, and every row has the same `scales`."""
    values = torch.full((n, k), code, dtype=torch.int8, device=device)
    return QuantLinear.from_quantized(values, scales.to(device).expand(n, -1), **options)


def every_kernel(layer):
    """Forces each kernel in turn, after the heuristic's own choice (which is all there is on a CPU)."""
    yield from _forcing(layer, layer.available_kernels())


def every_instance(layer):
    """As every_kernel, but only the first and last launch shape of each compiled instance."""
    by_instance = {}
    for name, kernel in layer._kernels_by_name().items():
        by_instance.setdefault(kernel.instance, []).append(name)
    yield from _forcing(layer, dict.fromkeys(name for names in by_instance.values() for name in (names[0], names[-1])))


def _forcing(layer, names):
    for name in [None, *names]:
        layer.force_kernel(name)
        yield name
    layer.force_kernel(None)
