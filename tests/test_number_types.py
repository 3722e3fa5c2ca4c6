import re
from pathlib import Path

import pytest
import torch

from qlinear.kernels.layout import SCOPES
from qlinear.number_types import STORED, WEIGHT_TYPES, Number
from qlinear.scheme import presets


def test_stored_numbers_stay_those_of_version_1():
    assert [STORED[number] for number in range(1, 7)] == ["int8", "float16", "bfloat16", "float32", "e4m3", "int4"]
    assert len(STORED) == len(Number) and 0 not in STORED


def test_the_kernels_number_types_and_scopes_alike():
    header = (Path(__file__).parents[1] / "csrc" / "common" / "types.h").read_text()

    def members(enumeration):
        return re.findall(r"k(\w+)", re.search(rf"enum class {enumeration} : int {{(.*?)}}", header)[1].lower())

    assert members("DType") == ["none", *(STORED[number] for number in sorted(STORED))]
    assert members("Scope") == list(SCOPES)


@pytest.mark.parametrize(
    ("kind", "expected"),
    [("int4", [-8, -2, 0, 7, 7]), ("int8", [-128, -2, 0, 19, 127]), ("e4m3", [-448, -2.5, 0.3125, 20, 448])],
)
def test_the_nearest_codes(kind, expected):
    assert Number(kind).nearest(torch.tensor([-1e4, -2.5, 0.3, 19.4, 1e4])).tolist() == expected


def test_presets_use_the_weight_types_with_inputs_that_they_take():
    assert {scheme.weights for scheme in presets().values()} == set(WEIGHT_TYPES)
    assert all(scheme.activations in (None, *scheme.weights.inputs) for scheme in presets().values())
