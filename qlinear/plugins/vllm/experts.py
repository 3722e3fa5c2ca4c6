"""vLLM's routed experts, on our grouped kernels. vLLM routes the tokens, and sums over the ranks."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, silu
from vllm.config import CUDAGraphMode
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, UnquantizedFusedMoEMethod
from vllm.model_executor.utils import set_weight_attrs

from qlinear.kernels.experts import ACTIVATIONS, Gate
from qlinear.layers.experts import QuantExperts, Recipe
from qlinear.plugins.vllm import log, options
from qlinear.plugins.vllm.parts import as_module
from qlinear.plugins.vllm.sheets import Sheet

INTERLEAVED = "swigluoai"  # the one activation whose gate and up rows alternate
OPENAI_LIMIT, OPENAI_ALPHA, STEP_LIMIT = 7.0, 1.702, 7.0  # fixed in vLLM's kernels


class QlinearMoEMethod(FusedMoEMethodBase):  # type: ignore[misc]
    def __init__(self, moe: Any, engine: Any, make_sheet: Callable[..., Sheet]) -> None:
        super().__init__(moe)
        self._engine, self._make_sheet = engine, make_sheet

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        """Under the names, and in the shapes, of vLLM's float experts."""
        inner, self._sheets = intermediate_size_per_partition, dict[str, Sheet]()
        shapes = {"w13": (inner * (1 + self.moe.is_act_and_mul), hidden_size), "w2": (hidden_size, inner)}
        for side, (n, k) in shapes.items():
            self._sheets[side] = self._make_sheet(layer.layer_name, (num_experts, n, k), params_dtype)
            tensors = {f"{side}_weight": self._sheets[side].parameter()}
            if self.moe.has_bias:
                tensors[f"{side}_bias"] = nn.Parameter(torch.zeros(num_experts, n, dtype=params_dtype), False)
            for name, tensor in tensors.items():
                setattr(layer, name, tensor)
                set_weight_attrs(tensor, attributes)

    def process_weights_after_loading(self, layer: Any) -> None:
        if self._sheets["w2"].is_closed:
            return
        for sheet in self._sheets.values():
            sheet.require_written(sheet.unwritten.any())
        if any(sheet.is_quantized for sheet in self._sheets.values()):
            self._install(layer)
        else:
            self._hand_back(layer)
        for sheet in self._sheets.values():
            sheet.close()

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **shared_experts: Any) -> Tensor:
        """vLLM runs the shared experts itself."""
        return self.experts(x, topk_ids if self._places is None else self._places[topk_ids], topk_weights)  # type: ignore[no-any-return]

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def maybe_make_prepare_finalize(self, routing_tables: Any = None) -> None:
        """Ranks then exchange tokens by vLLM's plain gather and scatter."""

    def _install(self, layer: Any) -> None:
        if self._engine.lora_config is not None:
            raise ValueError(
                f"vLLM cannot put adapters on qlinear's experts ({layer.layer_name}); leave out --enable-lora"
            )
        recipe = Recipe(_gate_of(layer), self.moe.is_act_and_mul, layer.apply_router_weight_on_input)
        # Not a child of the layer, where vLLM would walk through thousands of views.
        self.experts = QuantExperts(dict(self._single_layers(layer)), recipe)
        self.experts.batch_invariant = options.is_batch_invariant(self._engine)
        for name in ("w13_weight", "w2_weight", *["w13_bias", "w2_bias"] * self.moe.has_bias):
            delattr(layer, name)
        # An index of -1, which pads a batch, picks the added entry.
        self._places = None if layer.expert_map is None else pad(layer.expert_map, (0, 1), value=-1)
        if (cause := self.experts.obstacle()) and self._engine.compilation_config.cudagraph_mode != CUDAGraphMode.NONE:
            raise ValueError(
                f"{layer.layer_name} would run one expert at a time, which no CUDA graph can hold, because {cause}. "
                "Quantize all of a block's experts in the same way, or pass --enforce-eager"
            )
        down: Any = self.experts.get_submodule("0.down_proj")
        sizes = f"{self.experts.num_experts} experts of {down.in_features} x {down.out_features}"
        description = f"{sizes}, {getattr(down, 'scheme', 'float')}"
        log.kernels(layer.layer_name, description, lambda m: " + ".join(self.experts.kernels_for(m * layer.top_k)))

    def _single_layers(self, layer: Any) -> Iterator[tuple[str, nn.Module]]:
        count, _, inner = self._sheets["w2"].outline.shape
        if not self.moe.is_act_and_mul:
            firsts = {"up_proj": slice(None)}
        elif layer.activation.value == INTERLEAVED:
            firsts = {"gate_proj": slice(0, None, 2), "up_proj": slice(1, None, 2)}
        else:
            firsts = {"gate_proj": slice(inner), "up_proj": slice(inner, None)}
        for expert in range(count):
            for side, projections in (("w13", firsts), ("w2", {"down_proj": slice(None)})):
                sheet = self._sheets[side]
                for name, rows in projections.items():
                    part, *others = sheet.parts(expert, rows)
                    if others:
                        raise ValueError(f"vLLM fills {layer.layer_name}.{expert}.{name} from several stored layers")
                    bias = getattr(layer, f"{side}_bias")[expert, rows] if self.moe.has_bias else None
                    yield f"{expert}.{name}", as_module(sheet.name, part, bias, sheet.outline.dtype)

    def _hand_back(self, layer: Any) -> None:
        method, sizes = UnquantizedFusedMoEMethod(self.moe), self._sheets["w2"].outline.shape[1:]
        if method.maybe_roundup_sizes(*sizes, self.moe.in_dtype, self.moe.moe_parallel_config) != sizes:
            raise ValueError(f"vLLM would pad the float experts of {layer.layer_name}. Give them w8a16 when quantizing")
        for side, sheet in self._sheets.items():
            setattr(layer, f"{side}_weight", nn.Parameter(sheet.floats(), requires_grad=False))
        layer.quant_method = method


def _gate_of(layer: Any) -> Callable[..., Tensor]:
    name, limit = layer.activation.value.removesuffix("_no_mul"), layer.swiglu_limit
    if name in ACTIVATIONS:
        return Gate(name, limit if limit and layer.activation.value == "silu" else math.inf)
    if name == INTERLEAVED:
        return Gate("silu", OPENAI_LIMIT, OPENAI_ALPHA, offset=1)
    if name == "swigluoai_uninterleave":
        return Gate("silu", limit, layer.swiglu_alpha or 1, layer.swiglu_beta or 0)
    if name == "swiglustep":
        return functools.partial(_clamped_after_silu, limit or STEP_LIMIT)
    raise ValueError(f"qlinear lacks the activation {name} of {layer.layer_name}. Skip the experts when quantizing")


def _clamped_after_silu(limit: float, gate: Tensor, up: Tensor) -> Tensor:
    return silu(gate).clamp(max=limit) * up.clamp(-limit, limit)
