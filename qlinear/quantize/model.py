"""Replaces a model's linear layers in place, and reports what was and was not converted."""

import fnmatch
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from qlinear.layer import QuantLinear
from qlinear.quantize.linears import float_weight, has_own_forward, linear_base
from qlinear.scheme import Scheme, load_scheme

NAMES_SHOWN = 3
# Parents that compute with their children's weights instead of calling them.
WEIGHT_READERS = (nn.MultiheadAttention,)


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
            f"Converted {len(self.converted)} layers to {self.scheme}" + _some_of(self.converted),
            f"Size: {self.bytes_before / 2**20:.1f} MiB -> {self.bytes_after / 2**20:.1f} MiB; "
            f"{self.float_share:.0%} of the weights stay float",
        ]
        by_reason = defaultdict(list)
        for name, reason in self.skipped.items():
            by_reason[reason].append(name)
        lines += [f"Skipped {len(names)} ({reason})" + _some_of(names) for reason, names in by_reason.items()]
        return "\n".join(lines)


def quantize_model(
    model: nn.Module, scheme: str | Scheme = "w4a16", *, skip: str | Iterable[str] = (), **options: Any
) -> Report:
    """Replaces every nn.Linear and Conv1D of `model` with a QuantLinear, in place.

    Args:
        model: any module. Layers stay on their devices.
        scheme: a preset's name.
        skip: modules to leave float, with all that they hold. Each is a full name or a dotted tail of one,
            and may use shell wildcards: "lm_head", "mlp.gate", "model.layers.0", "*.layers.3?".
        options: such as `group_size` (-1: per channel); they override the preset's.

    Bad weights raise an error before anything is replaced.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    if linear_base(model):
        raise TypeError("a lone layer cannot be replaced in place; use QuantLinear.from_float(layer)")
    report = Report(load_scheme(scheme, **options), bytes_before=_size_in_bytes(model))
    targets = _find_targets(model, [skip] if isinstance(skip, str) else list(skip), report.skipped)
    for names in targets:
        try:
            float_weight(model.get_submodule(names[0]))
        except (TypeError, ValueError) as error:
            raise type(error)(f"{names[0]}: {error}. Nothing was converted") from None
    for names in targets:  # holds names, not modules, so that each float layer is freed once it is replaced
        layer = QuantLinear.from_float(model.get_submodule(names[0]), report.scheme)
        for name in names:
            parent, _, child = name.rpartition(".")
            setattr(model.get_submodule(parent), child, layer)
        report.converted += names

    floats = sum(parameter.numel() for parameter in model.parameters())
    quantized = sum(m.in_features * m.out_features for m in model.modules() if isinstance(m, QuantLinear))
    report.bytes_after, report.float_share = _size_in_bytes(model), floats / max(1, floats + quantized)
    return report


def linear_shapes(model: nn.Module) -> list[tuple[int, int]]:
    """(N, K) of each layer that quantize_model would convert. The model may be on the meta device."""
    layers = [model.get_submodule(names[0]) for names in _find_targets(model, [], {})]
    shapes = [layer.get_parameter("weight").shape for layer in layers]
    return [(a, b) if isinstance(layer, nn.Linear) else (b, a) for layer, (a, b) in zip(layers, shapes, strict=True)]


def _find_targets(model: nn.Module, patterns: list[str], skipped: dict[str, str]) -> list[list[str]]:
    """The names of each module to convert (a shared one has several). The rest goes into `skipped`."""
    names_of: dict[nn.Module, list[str]] = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        names_of[module].append(name)
    for pattern in patterns:
        if not any(_matches(name, pattern) for names in names_of.values() for name in names):
            raise ValueError(f"skip pattern {pattern!r} matches no module of the model")
    owners = Counter(_storage(weight) for module in names_of for weight in module.parameters(recurse=False))

    targets = []
    for module, names in names_of.items():
        if base := linear_base(module):
            reason: str | None
            if any(_matches(name, pattern) for name in names for pattern in patterns):
                reason = "named in skip"
            else:
                reason = _obstacle(
                    module, base, [model.get_submodule(name.rpartition(".")[0]) for name in names], owners
                )
            if reason:
                skipped |= dict.fromkeys(names, reason)
            else:
                targets.append(names)
        elif isinstance(module, QuantLinear):
            skipped |= dict.fromkeys(names, "already quantized")
        else:
            reason = "an embedding" if isinstance(module, nn.Embedding) else "a weight outside any linear layer"
            matrices = [name for name, weight in module.named_parameters(names[0], recurse=False) if weight.ndim >= 2]
            skipped |= dict.fromkeys(matrices, reason)
    return targets


def _obstacle(module: nn.Module, base: type[nn.Module], parents: list[nn.Module], owners: Counter[Any]) -> str | None:
    if has_own_forward(module, base):
        return "has its own forward"
    if any(owners[_storage(weight)] > 1 for name, weight in module.named_parameters(recurse=False) if name == "weight"):
        return "its weight is tied to another module's"
    if any(isinstance(parent, WEIGHT_READERS) for parent in parents):
        return "its parent reads the weight directly"
    if module._forward_hooks or module._forward_pre_hooks:
        return "has forward hooks, which would be lost"
    return None


def _matches(name: str, pattern: str) -> bool:
    return fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")


def _storage(tensor: Tensor) -> Any:
    """Equal for tied weights, whether they share the parameter or only its memory."""
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return id(tensor)
    return tensor.device, tensor.data_ptr()


def _size_in_bytes(model: nn.Module) -> int:
    tensors = [*model.parameters(), *model.buffers()]
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors if not nn.parameter.is_lazy(tensor))


def _some_of(names: list[str]) -> str:
    more = f" and {len(names) - NAMES_SHOWN} more" if len(names) > NAMES_SHOWN else ""
    return f": {', '.join(names[:NAMES_SHOWN])}{more}" if names else ""
