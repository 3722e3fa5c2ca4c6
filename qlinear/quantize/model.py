"""Replaces a model's linear layers in place, and reports what was and was not converted."""

import fnmatch
import sys
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from qlinear.integrations.registration import transformers_is_recent
from qlinear.layer import QuantLinear
from qlinear.notices import some_of
from qlinear.quantize.experts import expert_linears, is_stacked_experts, unstack
from qlinear.quantize.linears import float_weight, has_own_forward, linear_base, weight_shape
from qlinear.scheme import Scheme, load_scheme
from qlinear.sharded import is_sharded
from qlinear.weight import real_tensor

NAMED, TIED, EMBEDDING = "named in skip", "its weight is tied to another module's", "an embedding"
ROUTER = "an MoE router"  # tiny, and an error there changes which experts run
GATES = ("gate", "shared_expert_gate")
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
            f"Converted {len(self.converted)} layers to {self.scheme}" + some_of(self.converted),
            f"Size: {self.bytes_before / 2**20:.1f} MiB -> {self.bytes_after / 2**20:.1f} MiB; "
            f"{self.float_share:.0%} of the weights stay float",
        ]
        by_reason = defaultdict(list)
        for name, reason in self.skipped.items():
            by_reason[reason].append(name)
        lines += [f"Skipped {len(names)} ({reason})" + some_of(names) for reason, names in by_reason.items()]
        return "\n".join(lines)


def quantize_model(
    model: nn.Module, scheme: str | Scheme = "w4a16", *, skip: str | Iterable[str] = (), **options: Any
) -> Report:
    """Replaces every nn.Linear, Conv1D and MoE expert of `model` with QuantLinear, in place.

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
    if is_sharded(model):
        raise ValueError(
            "the model is sharded over several processes, and a shard alone would get other scales than the whole "
            "layer. Quantize it as it loads: qlinear.from_pretrained(name, scheme=..., distributed_config=...)"
        )
    report = Report(load_scheme(scheme, **options), bytes_before=_size_in_bytes(model))
    targets = find_targets(model, skip, report.skipped)
    for names in targets:
        _check_weights(model, names[0])
    for names in targets:  # holds names, not modules, so that each float layer is freed once it is replaced
        report.converted += _convert(model, names, report.scheme)
    if report.converted and "transformers.modeling_utils" in sys.modules and transformers_is_recent():
        from qlinear.integrations.quantizer import make_savable

        make_savable(model)

    floats = sum(parameter.numel() for parameter in model.parameters())
    quantized = sum(m.in_features * m.out_features for m in model.modules() if isinstance(m, QuantLinear))
    report.bytes_after, report.float_share = _size_in_bytes(model), floats / max(1, floats + quantized)
    return report


def linear_shapes(model: nn.Module) -> list[tuple[int, int]]:
    """(N, K) of each layer that quantize_model would convert. The model may be on the meta device."""
    targets = find_targets(model, [], {})
    return [weight_shape(layer) for names in targets for layer in _layers_in(model, names[0]).values()]


def find_targets(
    model: nn.Module,
    skip: str | Iterable[str],
    skipped: dict[str, str],
    tied: Collection[str] = (),
    routers: bool = False,
) -> list[list[str]]:
    """The names of each linear layer or stack of experts to convert (a shared one has several).

    The rest goes into `skipped`. `tied` names the weights that will be tied, where the model is not loaded yet.
    MoE routers are targets only with `routers`.
    """
    patterns = [skip] if isinstance(skip, str) else list(skip)
    names_of: dict[nn.Module, list[str]] = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        names_of[module].append(name)
    for pattern in patterns:
        if not any(_is_named(module, names, pattern) for module, names in names_of.items()):
            raise ValueError(f"skip pattern {pattern!r} matches no module of the model")
    owners = Counter(_storage(weight) for module in names_of for weight in module.parameters(recurse=False))

    targets = []
    for module, names in names_of.items():
        if (base := linear_base(module)) or is_stacked_experts(module):
            reason: str | None
            if any(_is_named(module, names, pattern) for pattern in patterns):
                reason = NAMED
            elif any(f"{name}.weight" in tied for name in names):
                reason = TIED
            elif not routers and any(is_router(model, name) for name in names):
                reason = ROUTER
            elif base is None:
                reason = "has its own forward" if "forward" in vars(module) else None
            else:
                parents = [model.get_submodule(name.rpartition(".")[0]) for name in names]
                reason = _obstacle(module, base, parents, owners)
            if reason:
                skipped |= dict.fromkeys(names, reason)
            else:
                targets.append(names)
        elif isinstance(module, QuantLinear):
            skipped |= dict.fromkeys(names, "already quantized")
        else:
            reason = EMBEDDING if isinstance(module, nn.Embedding) else "a weight outside any linear layer"
            matrices = [name for name, weight in module.named_parameters(names[0], recurse=False) if weight.ndim >= 2]
            skipped |= dict.fromkeys(matrices, reason)
    return targets


def is_router(model: nn.Module, name: str) -> bool:
    """Whether the layer is, or lies within, a module that weighs experts. A "gate" is one only beside them."""
    parts = name.split(".")
    gate_owners = (".".join(parts[:index]) for index, part in enumerate(parts) if part in GATES)
    return "router" in parts or any(_has_experts(model.get_submodule(owner)) for owner in gate_owners)


def _has_experts(module: nn.Module) -> bool:
    return "moe" in type(module).__name__.lower() or any("expert" in child for child in module._modules)


def _obstacle(module: nn.Module, base: type[nn.Module], parents: list[nn.Module], owners: Counter[Any]) -> str | None:
    if has_own_forward(module, base):
        return "has its own forward"
    if any(owners[_storage(weight)] > 1 for name, weight in module.named_parameters(recurse=False) if name == "weight"):
        return TIED
    if any(isinstance(parent, WEIGHT_READERS) for parent in parents):
        return "its parent reads the weight directly"
    if module._forward_hooks or module._forward_pre_hooks:
        return "has forward hooks, which would be lost"
    return None


def name_matches(name: str, pattern: str) -> bool:
    """Whether the pattern, with shell wildcards, is a run of the name's dotted parts."""
    return bool(name) and fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")


def _is_named(module: nn.Module, names: list[str], pattern: str) -> bool:
    """A stack of experts is converted whole or not at all, so naming one of its projections names it."""
    parts = (".0.gate_proj", ".0.up_proj", ".0.down_proj") if is_stacked_experts(module) else ("",)
    return any(name_matches(name + part, pattern) for name in names for part in parts)


def _layers_in(model: nn.Module, name: str) -> Mapping[str, nn.Module]:
    """A target's linear layers, by their names within it."""
    module = model.get_submodule(name)
    return expert_linears(module) if is_stacked_experts(module) else {"": module}


def _check_weights(model: nn.Module, name: str) -> None:
    for part, layer in _layers_in(model, name).items():
        try:
            float_weight(layer)
            if layer.bias is not None and not real_tensor(layer.bias, "the bias").isfinite().all():  # type: ignore[arg-type]
                raise ValueError("the bias holds NaN or infinity")
        except (TypeError, ValueError) as error:
            raise type(error)(f"{name}{part and '.'}{part}: {error}. Nothing was converted") from None


def _convert(model: nn.Module, names: list[str], scheme: Scheme) -> list[str]:
    layers = {part: QuantLinear.from_float(layer, scheme) for part, layer in _layers_in(model, names[0]).items()}
    if "" not in layers:
        unstack(model.get_submodule(names[0]), layers)
        return [f"{name}.{part}" for name in names for part in layers]
    for name in names:
        model.set_submodule(name, layers[""])
    return names


def _storage(tensor: Tensor) -> Any:
    """Equal for tied weights, whether they share the parameter or only its memory."""
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return id(tensor)
    return tensor.device, tensor.data_ptr()


def _size_in_bytes(model: nn.Module) -> int:
    tensors = [*model.parameters(), *model.buffers()]
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors if not nn.parameter.is_lazy(tensor))
