"""`qlinear.quantize_model`."""

from typing import Any

from torch import nn

from qlinear.hf import transformers_is_recent
from qlinear.kernels.invariance import require_row_scales
from qlinear.layers.floats import linear_base
from qlinear.layers.invariance import set_batch_invariant
from qlinear.layers.linear import has_quantized_layers
from qlinear.layers.sharded import is_sharded
from qlinear.models.anatomy import transformers_models
from qlinear.models.convert import Report, convert_layers, require_finite
from qlinear.models.rules import Config, Patterns, load_rules
from qlinear.models.targets import select_layers


def quantize_model(
    model: nn.Module,
    scheme: Config = "w4a16",
    *,
    skip: Patterns = (),
    include: Patterns = (),
    batch_invariant: bool = False,
    **options: Any,
) -> Report:
    """Replaces the nn.Linear and Conv1D layers of `model` with QuantLinear, and its MoE experts with QuantExperts.

    Of a transformers model it takes the blocks. The head, vision towers and MoE routers stay float unless named.

    Args:
        model: any module. Layers stay on their devices.
        scheme: a preset's name, or a TOML or JSON file that gives schemes to layers.
        skip: modules to leave float, with all that they hold. Each is a run of a name's dotted parts,
            and may use shell wildcards: "down_proj", "mlp.gate", "model.layers.0", "*.layers.3?".
        include: modules to quantize that would otherwise stay float, such as "lm_head".
        batch_invariant: whether a row's bits from the quantized layers must not depend on the other rows.
        options: such as `group_size` (-1: per channel); they override the scheme's.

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
    rules, inner = load_rules(scheme, skip, include, **options), dict(transformers_models(model))
    integrated = bool(inner) and transformers_is_recent()
    if integrated:
        from qlinear.hf.names import SaveNames
        from qlinear.hf.quantizer import attach_quantizer

    selection = select_layers(model, rules, SaveNames(model).stored if integrated and "" in inner else str)
    selection.require_dynamic()
    for name, choice in selection.choices().items() if batch_invariant else ():
        require_row_scales(name, choice.scheme.activation_scope)
    for one in inner.values():
        require_finite(one)
    report = convert_layers(model, selection, rules.default.scheme)
    if batch_invariant and has_quantized_layers(model):
        set_batch_invariant(model, batch_invariant)
    for one in inner.values() if integrated and report.converted else ():
        attach_quantizer(one)
    selection.notices.warn()
    if not report.converted:
        selection.surprises().warn()
    return report
