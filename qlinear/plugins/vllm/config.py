"""The quantization config that vLLM gets from the flag. It gives each layer its method."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from qlinear.kernels.layout import KERNEL_DTYPES
from qlinear.plugins.vllm import NAME, loader, options
from qlinear.plugins.vllm.experts import QlinearMoEMethod
from qlinear.plugins.vllm.linear import QlinearLinearMethod
from qlinear.plugins.vllm.sheets import RandomSheet, Sheet

VLLM_ADDITIONS = ("total_num_heads", "total_num_kv_heads")  # to a compressed-tensors config


class QlinearCacheMethod(BaseKVCacheMethod):  # type: ignore[misc]
    def create_weights(self, layer: Any) -> None:
        super().create_weights(layer)
        layer.q_scale.data.fill_(1)  # or queries would get the keys' scale, which may clip them


class QlinearConfig(QuantizationConfig):  # type: ignore[misc]
    def __init__(self, settings: dict[str, Any] | None = None) -> None:
        """Only random weights go by these settings. A real checkpoint's are read from its files."""
        super().__init__()
        self.settings = {key: value for key, value in (settings or {}).items() if key not in VLLM_ADDITIONS}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "QlinearConfig":
        return cls(config)

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: Any, user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        return NAME if user_quant == NAME else None

    def get_name(self) -> str:
        return NAME

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [*KERNEL_DTYPES]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        """Which layers are quantized shows only as they load. A float one then gets vLLM's own method."""
        engine = get_current_vllm_config()
        options.check(engine)
        if isinstance(layer, Attention | MLAAttention):
            return QlinearCacheMethod(self) if options.quantizes_cache(engine) else None
        if not isinstance(layer, LinearBase | ParallelLMHead | RoutedExperts):
            return None
        make_sheet: Callable[..., Sheet] = Sheet
        if engine.load_config.load_format != "dummy":
            loader.install()
        elif scheme := options.described_scheme(self.settings, self._first_part(layer, prefix), engine):
            make_sheet = functools.partial(RandomSheet, scheme=scheme)
        else:
            return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None
        if isinstance(layer, RoutedExperts):
            return QlinearMoEMethod(layer.moe_config, engine, make_sheet)
        return QlinearLinearMethod(prefix, engine, make_sheet)

    def _first_part(self, layer: nn.Module, prefix: str) -> str:
        if isinstance(layer, RoutedExperts):
            return f"{prefix}.0.{layer.ckpt_gate_proj_name}"
        leaf = prefix.rpartition(".")[2]
        return prefix.removesuffix(leaf) + self.packed_modules_mapping.get(leaf, [leaf])[0]  # type: ignore[no-any-return]
