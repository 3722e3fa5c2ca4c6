"""vLLM's linear layers and heads, on our kernels."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import LinearMethodBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, UnquantizedEmbeddingMethod
from vllm.model_executor.utils import set_weight_attrs

from qlinear import private_names
from qlinear.layers import merged
from qlinear.layers.linear import QuantLinear
from qlinear.layers.weight_view import WeightView
from qlinear.plugins.vllm import log, options
from qlinear.plugins.vllm.parts import Part, as_module
from qlinear.plugins.vllm.sheets import Sheet

DIGEST_KEY = "qlinear_layers"


class QlinearLinearMethod(LinearMethodBase):  # type: ignore[misc]
    def __init__(self, name: str, engine: Any, make_sheet: Callable[..., Sheet]) -> None:
        self._name, self._engine, self._make_sheet = name, engine, make_sheet

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        shape = sum(output_partition_sizes), input_size_per_partition
        self._sheet = self._make_sheet(self._name, shape, params_dtype)
        layer.weight = self._blank = self._sheet.parameter()
        set_weight_attrs(layer.weight, attributes | {"input_dim": 1, "output_dim": 0})

    def process_weights_after_loading(self, layer: Any) -> None:
        if self._sheet.is_closed:
            return
        if layer.weight is self._blank and self._sheet.is_quantized:
            self._install(layer, _launches(self._sheet.parts(slice(None)), self._sheet))
        else:
            self._hand_back(layer)
        self._sheet.close()

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if len(layer.launches) == 1:
            return _multiply(layer.launches[0], x, bias)
        widths = [launch.out_features for launch in layer.launches]
        biases = [None] * len(widths) if bias is None else bias.split(widths)
        return torch.cat([_multiply(launch, x, own) for launch, own in zip(layer.launches, biases, strict=True)], -1)

    def _install(self, layer: Any, launches: Sequence[Any]) -> None:
        def dequantize() -> Tensor:
            return torch.cat([one.dequantize() if isinstance(one, QuantLinear) else one.weight for one in launches])

        del layer.weight
        layer.weight = WeightView(dequantize, self._blank.shape, self._blank.dtype, self._sheet.device)
        layer.launches = nn.ModuleList(launches)
        private_names.require_quant_method(layer)
        for index, launch in enumerate(launches):
            if isinstance(launch, QuantLinear):
                launch.batch_invariant = options.is_batch_invariant(self._engine)
                part = f"part {index + 1} of {len(launches)}, " * (len(launches) > 1)
                log.kernels(
                    self._name,
                    f"{part}{launch.out_features} x {launch.in_features}, {launch.scheme}",
                    launch.kernel_for,
                )
            self._add_to_digest(launch.signature() if isinstance(launch, QuantLinear) else repr(launch))

    def _hand_back(self, layer: Any) -> None:
        is_head = isinstance(layer, ParallelLMHead)
        if not is_head:  # a draft model gets its target's head later
            self._sheet.require_written(self._sheet.unwritten.all())
        if layer.weight is self._blank:  # or else it is tied to the embedding
            layer.weight = nn.Parameter(self._sheet.floats(), requires_grad=False)
        layer.quant_method = UnquantizedEmbeddingMethod() if is_head else UnquantizedLinearMethod()

    def _add_to_digest(self, text: str) -> None:
        """A compiled graph holds each layer's layout and plan, and vLLM finds cached graphs by its config alone."""
        hashed = self._engine.additional_config
        hashed[DIGEST_KEY] = hashlib.sha256(f"{hashed.get(DIGEST_KEY)} {self._name} {text}".encode()).hexdigest()


def _launches(parts: Sequence[Part], sheet: Sheet) -> list[nn.Module]:
    """Neighbours share a launch wherever that is exact."""
    runs: list[list[nn.Module]] = []
    for part in parts:
        layer = as_module(sheet.name, part, None, sheet.outline.dtype)
        if runs and not merged.obstacle([*runs[-1], layer]):
            runs[-1].append(layer)
        else:
            runs.append([layer])
    return [merged.merge(run) if len(run) > 1 else run[0] for run in runs]


def _multiply(launch: Any, x: Tensor, bias: Tensor | None) -> Tensor:
    if isinstance(launch, QuantLinear):
        return launch.multiply(x, bias)
    return nn.functional.linear(x, launch.weight, bias)
