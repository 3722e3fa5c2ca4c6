"""Writes compressed-tensors checkpoints, which vLLM and transformers load."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from qlinear.activations import Activations
from qlinear.formats.base import UnfitError, Writer, integer_zeros, is_head
from qlinear.formats.compressed_tensors import FP4_FORMATS, FP4_TENSORS, PACKED
from qlinear.formats.words import pack_words
from qlinear.number_types import FP4_GROUPS, Number
from qlinear.plain import BLOCK_COLUMNS, SMALLEST_GROUP, PlainLayer, per_row, regrouped
from qlinear.scheme import ALL
from qlinear.weight import QuantizedWeight

# Names without a block's number, such as the heads that another class puts on the same model.
OUTSIDE_BLOCKS = r"(?!.*\b\d+\.)"


class CompressedTensorsWriter(Writer):
    name = "compressed-tensors"

    def __init__(self) -> None:
        super().__init__()
        self._groups: dict[str, dict[str, Any]] = {}  # by layer

    def tensors(self, name: str, layer: PlainLayer) -> dict[str, Tensor]:
        if layer.weight.g_idx is not None:
            raise UnfitError("act-order")  # which current releases refuse to load
        if layer.kind.is_fp4:
            self._groups[name] = _fp4_group(layer)
            return FP4_TENSORS.write(layer)
        packed = not layer.is_blockwise
        weight = self._in_whole_groups(name, layer.weight) if packed else layer.weight
        if weight.group_size == ALL and weight.block_rows != ALL:
            weight = per_row(weight)
        if packed:
            tensors = {
                "weight_packed": pack_words(weight.values, layer.kind.bits),
                "weight_shape": torch.tensor(weight.values.shape),
            }
        else:
            tensors = {"weight": weight.values}
        granularity = _granularity(weight, packed)
        tensors["weight_scale"] = weight.scales.reshape(1) if granularity["strategy"] == "tensor" else weight.scales
        if (zeros := integer_zeros(layer, weight)) is not None:
            tensors["weight_zero_point"] = pack_words(zeros.T, layer.kind.bits).T
        if layer.activations and (static := layer.activations.static):
            tensors["input_scale"] = torch.tensor([static.scale], dtype=torch.float32)
            if static.zero:
                tensors["input_zero_point"] = torch.tensor([static.zero], dtype=torch.int8)

        self._groups[name] = {
            "format": PACKED if packed else "int-quantized" if layer.kind.is_integer else "float-quantized",
            "weights": _arguments(layer.kind, symmetric=zeros is None, dynamic=False) | granularity,
            "input_activations": layer.activations and _input_arguments(layer.activations),
            "output_activations": None,
        }
        return tensors

    def group_of(self, name: str) -> dict[str, Any]:
        return self._groups[name]

    def settings(self, float_layers: list[str], aliases: Mapping[str, list[str]]) -> dict[str, Any]:
        def spelled(names: list[str]) -> list[str]:  # vLLM looks for one spelling, and transformers for another
            return list(dict.fromkeys(spelling for name in names for spelling in (name, *aliases.get(name, ()))))

        targets = defaultdict(list)
        # transformers takes the first group for the experts'.
        for name in sorted(self._groups, key=lambda name: not (".experts." in name and name in aliases)):
            targets[json.dumps(self._groups[name])].append(name)
        groups = [json.loads(text) | {"targets": spelled(names)} for text, names in targets.items()]
        if len(groups) == 1:
            heads = filter(is_head, groups[0]["targets"])  # which are not of the class Linear in vLLM
            groups[0]["targets"] = ["Linear", *heads]
            if not any(re.match(OUTSIDE_BLOCKS, name) for name in self._groups):
                float_layers = [*float_layers, f"re:{OUTSIDE_BLOCKS}"]
        formats = {group["format"] for group in groups}
        return {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
            "ignore": spelled(float_layers),
        }

    def _in_whole_groups(self, name: str, weight: QuantizedWeight) -> QuantizedWeight:
        """The format has no short last group."""
        k, size = weight.values.shape[1], weight.group_size
        if size == ALL or k % size == 0:
            return weight
        if size > k:
            return QuantizedWeight(weight.values, weight.scales, weight.zeros, None, ALL)
        if (whole := math.gcd(size, k)) < SMALLEST_GROUP:
            raise UnfitError(f"groups of {size}, which do not divide its {k} columns")
        remark = f"groups of {size} are saved as groups of {whole}, which divide K and give the same weights"
        self.notices.add(remark, name)
        return regrouped(weight, whole)


def _fp4_group(layer: PlainLayer) -> dict[str, Any]:
    has_global = layer.kind is Number.NVFP4
    weights = _arguments(layer.kind, symmetric=True, dynamic=False) | {
        "strategy": "tensor_group" if has_global else "group",
        "group_size": FP4_GROUPS[layer.kind],
        "scale_dtype": str(torch.float8_e4m3fn if has_global else torch.uint8),
    }
    inputs = None if layer.weight.fp4_input_scale is None else weights | {"dynamic": "local" if has_global else True}
    return {
        "format": FP4_FORMATS[layer.kind],
        "weights": weights,
        "input_activations": inputs,
        "output_activations": None,
    }


def _arguments(kind: Number, symmetric: bool, dynamic: bool) -> dict[str, Any]:
    number = {"type": "int" if kind.is_integer else "float", "num_bits": kind.bits}
    return number | {"symmetric": symmetric, "dynamic": dynamic}


def _granularity(weight: QuantizedWeight, packed: bool) -> dict[str, Any]:
    n, k = weight.values.shape
    if weight.group_size == ALL:
        return {"strategy": "tensor" if weight.block_rows == ALL else "channel"}
    if packed or (weight.block_rows == 1 and k % weight.group_size == 0):
        return {"strategy": "group", "group_size": weight.group_size}
    rows = n if weight.block_rows == ALL else weight.block_rows
    return {"strategy": "block", "block_structure": [rows, weight.group_size]}


def _input_arguments(activations: Activations) -> dict[str, Any]:
    kind, scope, symmetric, static = activations
    if static:
        return _arguments(kind, static.zero == 0, dynamic=False) | {"strategy": "tensor"}
    size = {"group_size": BLOCK_COLUMNS} if scope == "group" else {}
    return _arguments(kind, symmetric, dynamic=True) | {"strategy": scope} | size
