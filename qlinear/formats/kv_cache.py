"""A checkpoint's KV-cache quantization. qlinear does not apply it, but keeps it for the engines that do."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor

from qlinear.formats.settings import Settings
from qlinear.formats.tensors import TensorSource

SCHEME = "kv_cache_scheme"
GROUPS = "attention_groups"  # where a format without config_groups keeps those that concern attention alone
STATIC_FP8 = {"type": "float", "num_bits": 8, "strategy": "tensor", "symmetric": True, "dynamic": False}


class KvCache(NamedTuple):
    """In the terms of compressed-tensors."""

    scales: dict[str, Tensor]
    scheme: dict[str, Any] | None
    groups: dict[str, Any]

    @classmethod
    def read(cls, quantization: Settings | None, source: TensorSource, scales: Iterable[str]) -> "KvCache":
        values = {} if quantization is None else quantization.values
        scheme = values.get(SCHEME) or values.get("kv_cache_quant_algo")
        scheme = STATIC_FP8 if scheme in ("static", "FP8") else scheme  # as native FP8 and ModelOpt say it
        groups = {
            f"attention_{index}": group
            for index, group in enumerate((values.get("config_groups") or values.get(GROUPS) or {}).values())
            if isinstance(group, dict)
            and not group.get("weights")
            and re.search("attn|attention", str(group.get("targets")), re.IGNORECASE)
        }
        tensors = {name: source.read(name).clone() for name in scales}
        return cls(tensors, scheme if isinstance(scheme, dict) else None, groups)

    def added_to(self, settings: dict[str, Any]) -> dict[str, Any]:
        key = "config_groups" if "config_groups" in settings else GROUPS
        added = {SCHEME: self.scheme, key: settings.get(key, {}) | self.groups}
        return settings | {key: value for key, value in added.items() if value}
