import pytest
import torch
from torch import nn

from helpers import make_case
from qlinear import QuantLinear
from qlinear.layers.merged import merge, obstacle


def storages(*modules):
    tensors = [tensor for module in modules for tensor in module.state_dict(keep_vars=True).values()]
    return {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}


@pytest.mark.parametrize("m", [1, 9, 300])
def test_a_merged_layer_and_its_members_give_the_members_products(device, scheme, m):
    cases = [make_case(n, 1100, device, bias=torch.bfloat16, scheme=scheme) for n in (256, 128, 72)]
    layers = [case.layer for case in cases]
    weights, size = [layer.dequantize() for layer in layers], sum(storages(*layers).values())
    x = torch.randn(m, 1100, device=device, dtype=torch.bfloat16)
    assert obstacle(layers) is None
    merged = merge(layers)

    assert torch.equal(merged.dequantize(), torch.cat(weights))
    assert sum(storages(merged, *layers).values()) < 1.01 * size
    for case, weight, y in zip(cases, weights, merged(x).split([256, 128, 72], dim=-1), strict=True):
        assert torch.equal(case.layer.dequantize(), weight)
        case.check(x, y)
        case.check(x)


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", ["w4a16", "w8a16", "w4a8-fp8"])
@pytest.mark.parametrize("options", [{}, {"group_size": 32, "zeros": torch.int8}, {"group_size": -1}], ids=str)
def test_every_kernel_reads_a_member(scheme, options):
    cases = [make_case(n, 700, "cuda", scheme=scheme, **options) for n in (48, 80, 24)]
    merge([case.layer for case in cases])
    x = torch.randn(19, 700, device="cuda", dtype=torch.bfloat16)
    for case in cases[1:]:
        for kernel in case.layer.available_kernels():
            case.layer.force_kernel(kernel)
            case.check(x, label=kernel)


def test_float_layers_keep_their_parameters():
    layers = [nn.Linear(8, n) for n in (3, 5)]
    x, weight = torch.randn(2, 8), layers[1].weight
    expected = torch.cat([layer(x) for layer in layers], dim=-1)
    merged = merge(layers)
    torch.testing.assert_close(merged(x), expected)
    assert layers[1].weight is weight and weight.requires_grad and len(storages(merged, *layers)) == 2


def quantized(n=32, scheme="w4a16", bias=False, **options):
    return QuantLinear.from_float(nn.Linear(256, n, bias=bias), scheme, **options)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: [quantized(), nn.Linear(256, 32, bias=False)], "only some"),
        (lambda: [quantized(), quantized(bias=True)], "biases"),
        (lambda: [quantized(), quantized(group_size=64)], "schemes"),
        (lambda: [quantized(), quantized(scheme="w4a8-int8")], "schemes"),
        (lambda: [quantized(24), quantized()], "multiples of 16"),
        (lambda: [quantized(192, "fp8-block"), quantized(128, "fp8-block")], "multiples of 128"),
        (lambda: [quantized(scheme="fp8-tensor", input_scale=scale) for scale in (0.5, 0.25)], "static activation"),
        (lambda: [make_case(32, 256, "cpu", 64, act_order=True).layer for _ in range(2)], "column orders"),
    ],
)
def test_layers_that_one_launch_would_change_are_not_merged(make, cause):
    assert cause in obstacle(make())
