"""Replaces a model's linear layers in place, and reports what was and was not converted."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from qlinear.formats.fusion import sharing_global_scales
from qlinear.kernels.layout import pack
from qlinear.layers.dispatch import hook_like, hook_of, weights_present
from qlinear.layers.floats import float_weight, weight_shape
from qlinear.layers.linear import QuantLinear
from qlinear.models.anatomy import joined, top_k_of
from qlinear.models.experts import replace_experts
from qlinear.models.rules import load_rules
from qlinear.models.stacks import expert_linears, is_stacked_experts, own_copy
from qlinear.models.targets import Selection, Target, select_layers
from qlinear.notices import Notices, some_of
from qlinear.quantize.fp4_rounding import peak_of
from qlinear.quantize.rounding import quantize_weight
from qlinear.scheme import Scheme
from qlinear.weight import extremes, real_tensor


@dataclass
class Report:
    """What `quantize_model` did. Print it."""

    scheme: Scheme
    converted: list[str] = field(default_factory=list)  # module names
    skipped: dict[str, str] = field(default_factory=dict)  # name: reason
    bytes_before: int = 0
    bytes_after: int = 0
    float_share: float = 1.0  # of the model's weights

    def __str__(self) -> str:
        lines = [
            f"Converted {len(self.converted)} layers to {self.scheme}" + some_of(self.converted),
            f"Size: {self.bytes_before / 2**20:.1f} MiB -> {self.bytes_after / 2**20:.1f} MiB; "
            f"{self.float_share:.0%} of the weights stay float",
        ]
        by_reason = Notices()
        for name, reason in self.skipped.items():
            by_reason.add(reason, name)
        lines += [f"Skipped {len(names)} ({reason})" + some_of(names) for reason, names in by_reason.items()]
        return "\n".join(lines)


def convert_layers(model: nn.Module, selection: Selection, scheme: Scheme) -> Report:
    """Bad weights raise an error before anything is replaced. `scheme` is the usual one, for the report."""
    report = Report(scheme, skipped=selection.skipped, bytes_before=_size_in_bytes(model))
    shared = sharing_global_scales({name: choice.scheme for name, choice in selection.choices().items()})
    sharing, peaks = {name for names in shared for name in names}, dict[str, float]()
    for target in selection.targets:
        peaks |= _checked_peaks(model.get_submodule(target.names[0]), target, sharing)
    for names in shared:
        peaks |= dict.fromkeys(names, max(peaks[name] for name in names))
    for target in selection.targets:  # holds names, not modules, so that each float layer is freed once it is replaced
        _convert(model, target, peaks)
        report.converted += [joined(name, part) for name in target.names for part in target.choices]

    floats = sum(parameter.numel() for parameter in model.parameters())
    quantized = sum(m.in_features * m.out_features for m in model.modules() if isinstance(m, QuantLinear))
    report.bytes_after, report.float_share = _size_in_bytes(model), floats / max(1, floats + quantized)
    return report


def require_finite(model: nn.Module) -> None:
    """For a transformers model, in which no weight is meant to be infinite."""
    for name, parameter in model.named_parameters():
        if parameter.numel() > 1 and not parameter.is_meta and not extremes(parameter).isfinite().all():
            raise ValueError(f"{name} holds NaN or infinity. Nothing was converted")


def converted_shapes(model: nn.Module) -> tuple[list[tuple[int, int]], list[tuple[int, int, int, int]]]:
    """(N, K) of each layer that quantize_model would convert, and (experts, top_k, hidden, inner) of each block of
    experts. The model may be on the meta device."""
    modules = {
        names[0]: model.get_submodule(names[0]) for names, _ in select_layers(model, load_rules("w4a16")).targets
    }
    blocks = [
        (
            len(module.get_parameter("down_proj")),
            top_k_of(model, name),
            *weight_shape(_layers_in(module)["0.down_proj"]),
        )
        for name, module in modules.items()
        if is_stacked_experts(module)
    ]
    return [weight_shape(module) for module in modules.values() if not is_stacked_experts(module)], blocks


def _layers_in(module: nn.Module) -> Mapping[str, nn.Module]:
    """A target's linear layers, by their names within it."""
    return expert_linears(module) if is_stacked_experts(module) else {"": module}


def _checked_peaks(module: nn.Module, target: Target, wanted: Container[str]) -> dict[str, float]:
    """Checks every weight. Returns the largest magnitude in those that are `wanted`, by the layer's full name."""
    peaks = {}
    with weights_present(module):
        layers = _layers_in(module)
        for part in target.choices:
            name, layer = joined(target.names[0], part), layers[part]
            try:
                weight = float_weight(layer)
                if layer.bias is not None and not real_tensor(layer.bias, "the bias").isfinite().all():  # type: ignore[arg-type]
                    raise ValueError("the bias holds NaN or infinity")
            except (TypeError, ValueError) as error:
                raise type(error)(f"{name}: {error}. Nothing was converted") from None
            if name in wanted:
                peaks[name] = peak_of(weight)
    return peaks


def _convert(model: nn.Module, target: Target, peaks: Mapping[str, float]) -> None:
    module, layers = model.get_submodule(target.names[0]), dict[str, nn.Module]()
    with weights_present(module):
        for part, layer in _layers_in(module).items():
            choice = target.choices.get(part)
            peak = peaks.get(joined(target.names[0], part))
            layers[part] = own_copy(layer) if choice is None else _quantized(layer, choice.scheme, peak)
    for layer in layers.values() if (hook := hook_of(module)) else ():
        hook_like(layer, hook, hook.offload)
    new = layers[""] if "" in layers else replace_experts(model, target.names[0], layers)
    for name in target.names:
        model.set_submodule(name, new)


def _quantized(linear: Any, scheme: Scheme, peak: float | None) -> QuantLinear:
    weight = float_weight(linear)
    packed = pack(quantize_weight(weight, scheme, peak=peak), scheme)
    return QuantLinear(packed, scheme, linear.bias, weight.dtype).train(linear.training)


def _size_in_bytes(model: nn.Module) -> int:
    tensors = [*model.parameters(), *model.buffers()]
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors if not nn.parameter.is_lazy(tensor))
