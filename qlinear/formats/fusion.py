"""Layers that vLLM joins into one. It gives such an NVFP4 layer a single global scale, whatever the files say, so its
parts must be quantized with the same."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

from qlinear.number_types import Number
from qlinear.scheme import Scheme

FUSED = {  # the parts, in the order of their rows: the names that vLLM's models give the whole
    ("q_proj", "k_proj", "v_proj"): ("qkv_proj",),
    ("query", "key", "value"): ("qkv_proj",),
    ("gate_proj", "up_proj"): ("gate_up_proj",),
    ("w1", "w3"): ("gate_up_proj", "w13"),
    ("q_a_proj", "kv_a_proj_with_mqa"): ("fused_qkv_a_proj",),
    ("in_proj_qkv", "in_proj_z"): ("in_proj_qkvz",),
    ("in_proj_b", "in_proj_a"): ("in_proj_ba",),
}
_FUSED_WITH = {leaf: leaves for leaves in FUSED for leaf in leaves}
EXPERTS = re.compile(r".*\bexperts(?=\.\d+\.)")


def fused_layers(names: Iterable[str]) -> list[list[str]]:
    """Those that would be joined with another of them, in the order of their rows."""
    found: dict[tuple[str, tuple[str, ...]], dict[str, str]] = defaultdict(dict)
    for name in names:
        parent, _, leaf = name.rpartition(".")
        if leaf in _FUSED_WITH:
            found[parent, _FUSED_WITH[leaf]][leaf] = name
    return [[parts[leaf] for leaf in order if leaf in parts] for (_, order), parts in found.items() if len(parts) > 1]


def stacked_layers(names: Iterable[str]) -> dict[str, list[str]]:
    """Those of each block's experts, by the name of their stack."""
    stacks = defaultdict(list)
    for name in names:
        if stack := EXPERTS.match(name):
            stacks[stack[0]].append(name)
    return stacks


def vllm_modules(names: Iterable[str]) -> dict[str, list[str]]:
    """The layers within each module that vLLM makes of several, by its name there."""
    names = list(names)
    modules = dict(stacked_layers(names))
    for parts in fused_layers(name for name in names if not EXPERTS.match(name)):
        leaf = parts[0].rpartition(".")[2]
        modules |= {parts[0].removesuffix(leaf) + whole: parts for whole in FUSED[_FUSED_WITH[leaf]]}
    return modules


def sharing_global_scales(schemes: Mapping[str, Scheme]) -> list[list[str]]:
    return fused_layers(name for name, scheme in schemes.items() if scheme.weights is Number.NVFP4)
