"""Layers that serving engines join into one. vLLM gives such an NVFP4 layer a single global scale, whatever the files
say, so its parts must be quantized with the same."""

from collections.abc import Iterable, Mapping

from qlinear.number_types import Number
from qlinear.scheme import Scheme

FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
_FUSED_WITH = {leaf: leaves for leaves in FUSED for leaf in leaves}


def fused_layers(names: Iterable[str]) -> list[list[str]]:
    """Those that would be joined with another of them."""
    found: dict[tuple[str, tuple[str, ...]], list[str]] = {}
    for name in names:
        parent, _, leaf = name.rpartition(".")
        if leaf in _FUSED_WITH:
            found.setdefault((parent, _FUSED_WITH[leaf]), []).append(name)
    return [parts for parts in found.values() if len(parts) > 1]


def sharing_global_scales(schemes: Mapping[str, Scheme]) -> list[list[str]]:
    return fused_layers(name for name, scheme in schemes.items() if scheme.weights is Number.NVFP4)
