"""Shards for any number of ranks, in one process, and so on the kernels too."""

import pytest
import torch

from helpers import A8_SCHEMES, check_product, make_case
from qlinear import QuantLinear
from qlinear.activations import StaticRange
from qlinear.kernels.layout import pack, unpack
from qlinear.slicing import column_obstacle, cut_columns, cut_rows, pick_rows

BF16 = torch.bfloat16


def shards(layer, cut, length, step, static=None):
    for start in range(0, length, step):
        part = slice(start, min(start + step, length))
        weight, scheme = cut(unpack(layer.packed), layer.scheme, part)
        yield part, QuantLinear(pack(weight, scheme, static), scheme, None, BF16)


@pytest.mark.parametrize("height", [128, 96, 101])
def test_any_rows_are_a_part_of_the_same_layer(device, variant, height):
    case = make_case(300, 256, device, **variant)
    for rows, shard in shards(case.layer, cut_rows, 300, height):
        assert torch.equal(shard.dequantize().double(), case.weight[rows])
        for m in (1, 200):
            x = torch.randn(m, 256, device=device, dtype=BF16)
            check_product(shard(x), case.seen(x), case.weight[rows], 0)


@pytest.mark.parametrize(
    ("options", "width"),
    [
        ({"zeros": torch.int8}, 160),
        ({"scheme": "w8a16"}, 192),
        ({"group_size": -1, "zeros": torch.int8}, 101),
        ({"scheme": "fp8-block"}, 128),
        ({"scheme": "fp8-tensor", "input_scale": 0.01}, 101),
        ({"scheme": "w4a8-int8", "input_scale": 0.03, "input_zero": -7}, 96),
        ({"scheme": "w8a8-int8", "input_scale": 0.03, "input_zero": -7}, 101),
    ],
)
def test_columns_without_an_obstacle_give_the_terms_of_the_same_layer(device, options, width):
    case = make_case(200, 450, device, **options)
    static = StaticRange(options["input_scale"], options.get("input_zero", 0)) if "input_scale" in options else None
    assert column_obstacle(unpack(case.layer.packed), case.layer.scheme, static is not None, width) is None
    for columns, shard in shards(case.layer, cut_columns, 450, width, static):
        assert torch.equal(shard.dequantize().double(), case.weight[:, columns])
        for m in (1, 200):
            x = torch.randn(m, 450, device=device, dtype=BF16)
            check_product(shard(x[:, columns]), case.seen(x)[:, columns], case.weight[:, columns], 0)


def test_rows_in_any_order(device, variant):
    case, rows = make_case(300, 256, device, **variant), torch.randperm(300)[:200]
    weight, scheme = pick_rows(unpack(case.layer.packed), case.layer.scheme, rows)
    x = torch.randn(9, 256, device=device, dtype=BF16)
    check_product(QuantLinear(pack(weight, scheme), scheme, None, BF16)(x), case.seen(x), case.weight[rows], 0)


@pytest.mark.filterwarnings("ignore:qlinear.*uneven groups")
@pytest.mark.parametrize(("options", "width"), [({"act_order": True, "zeros": torch.int8}, 256), ({}, 80), ({}, 101)])
def test_integer_groups_may_be_cut_anywhere(device, options, width):
    case = make_case(200, 512, device, **options)
    for columns, shard in shards(case.layer, cut_columns, 512, width):
        x = torch.randn(9, shard.in_features, device=device, dtype=BF16)
        assert torch.equal(shard.dequantize().double(), case.weight[:, columns])
        check_product(shard(x), x.double(), case.weight[:, columns], 0)


@pytest.mark.parametrize(("scheme", "start"), [("fp8-block", 192), ("mxfp4", 48), ("nvfp4", 24)])
def test_other_groups_may_not(scheme, start):
    layer = make_case(16, 384, "cpu", scheme=scheme).layer
    with pytest.raises(ValueError, match=f"from column {start} would cut its groups"):
        cut_columns(unpack(layer.packed), layer.scheme, slice(start, 384))


@pytest.mark.parametrize(
    ("options", "width", "cause"),
    [
        *(({"scheme": scheme}, 128, "whole row") for scheme in A8_SCHEMES if scheme != "fp8-block"),
        ({"act_order": True}, 128, "act-order"),
        ({}, 80, "multiple of 32"),
        ({"scheme": "fp8-block"}, 192, "multiple of 128"),
        ({"scheme": "fp8-block", "group_size": -1}, 192, "multiple of 128"),  # for the activations' sake
    ],
)
def test_obstacles(options, width, cause):
    layer = make_case(16, 384, "cpu", **options).layer
    assert cause in column_obstacle(unpack(layer.packed), layer.scheme, False, width)
