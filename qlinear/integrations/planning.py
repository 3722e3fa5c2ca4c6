"""Decides, from a float checkpoint's headers and the rules, what each layer becomes."""

import math
from dataclasses import replace
from typing import Any

from qlinear.formats.files import DTYPES
from qlinear.formats.plain import SMALLEST_GROUP
from qlinear.formats.serving import ServedLayer, vllm_obstacles
from qlinear.integrations.calibrating import decoder_blocks
from qlinear.integrations.float_source import FloatSource
from qlinear.integrations.matching import tied_names
from qlinear.integrations.saving import float_layers
from qlinear.integrations.survey import Survey
from qlinear.notices import Notices
from qlinear.quantize.blocks import Target
from qlinear.quantize.linears import is_conv1d, linear_base, weight_shape
from qlinear.quantize.model import NAMED, find_targets, is_router
from qlinear.quantize.rules import Rules
from qlinear.quantize.summary import LayerSummary, Summary
from qlinear.scheme import ALL, Scheme

OUTSIDE, ROUTER = "as it is outside the decoder's blocks", "as a router"


def make_plan(survey: Survey, source: FloatSource, rules: Rules, calibrated: bool) -> Summary:
    _, model, match = survey
    plan, blocks = Summary(notices=match.notices), decoder_blocks(model)
    if calibrated and blocks is None:
        raise ValueError(f"calibration needs a decoder-only model, and {type(model).__name__} is not one")
    spellings = {name: [name] for name, _ in model.named_modules()}
    for name, place in source.places.items():
        spellings[name.rpartition(".")[0]] += [] if place.part is not None else [place.stored.rpartition(".")[0]]
    rules.check_patterns({spelling for names in spellings.values() for spelling in names})

    skipped: dict[str, str] = {}
    names = [name for name, *_ in find_targets(model, [], skipped, tied_names(model), routers=True)]
    matching, sensitive = {name: rules.matching(spellings[name]) for name in names}, {}
    for name in names:
        if not name.startswith(f"{blocks}.") if blocks else model.get_submodule(name) is model.get_output_embeddings():
            sensitive[name] = OUTSIDE
        elif is_router(model, name):
            sensitive[name] = ROUTER
    # "mlp" is not meant for the router within it, nor "self_attn" for the vision tower.
    broad = {pattern for name in names if name not in sensitive for pattern in matching[name]}
    used = set()
    for name in names:
        module, outside = model.get_submodule(name), sensitive.get(name) == OUTSIDE
        pattern = next((one for one in matching[name] if name not in sensitive or one not in broad), None)
        if rules.skips(spellings[name]):
            skipped[name] = NAMED
        elif not linear_base(module) or f"{name}.weight" not in source.places:
            skipped[name] = "as transformers assembles it from other tensors"
        elif pattern is None and name in sensitive:
            skipped[name] = f"{sensitive[name]}, unless a [[layers]] rule names it"
        else:
            used.add(pattern)
            choice, (n, k) = rules.choice_for(pattern), weight_shape(module)
            if calibrated and outside:
                plan.notices.add(
                    "only the decoder's blocks are calibrated; these are rounded, with no static scale", name
                )
            if choice.static and not calibrated:
                raise ValueError("static_activations needs calibration text")
            stored, part = source.places[f"{name}.weight"]
            entry = match.files.entries[stored]
            if part is None and entry.shape != module.weight.shape:  # a single expert's is known only now
                raise match.files.error(stored, f"is {entry}, but the config calls for {list(module.weight.shape)}")
            scheme = _in_whole_groups(choice.scheme, k, name, plan.notices)
            static = choice.is_static(calibrated) and not outside
            plan.layers[name] = LayerSummary(Target(scheme, static, DTYPES[entry.dtype]), n, k)
    if not plan.layers:
        raise ValueError("no layer is left to quantize: " + "; ".join(sorted(set(skipped.values()))))
    for name, reason in skipped.items():
        plan.floats.add(reason, name)
    for pattern, _ in rules.layers:
        if pattern not in used:
            plan.notices.add(
                "these patterns change nothing, as their layers stay float or an earlier rule wins", pattern
            )

    plan.vllm = serving_obstacles(model, plan)
    plan.bytes_before = sum(entry.nbytes for entry in match.files.entries.values())
    plan.bytes_after = sum(match.files.entries[stored].nbytes for stored in match.floats.values()) + sum(
        layer.target.scheme.stored_bytes(layer.n, layer.k) - layer.n * layer.k * layer.target.dtype.itemsize
        for layer in plan.layers.values()
    )
    return plan


def serving_obstacles(model: Any, plan: Summary) -> Notices:
    layers = {
        name: ServedLayer(one.target.scheme, one.target.static, one.n, one.k, is_conv1d(model.get_submodule(name)))
        for name, one in plan.layers.items()
    }
    return vllm_obstacles(layers, float_layers(model, plan.layers))


def _in_whole_groups(scheme: Scheme, k: int, name: str, notices: Notices) -> Scheme:
    """compressed-tensors has no short last group for integer weights."""
    if scheme.is_blockwise or scheme.group_size == ALL or k % scheme.group_size == 0:
        return scheme
    size = math.gcd(scheme.group_size, k)
    chosen = f"groups of {size}" if size >= SMALLEST_GROUP else "one scale per channel, which is less accurate"
    notices.add(f"groups of {scheme.group_size} do not divide K = {k}, so these layers get {chosen}", name)
    return replace(scheme, group_size=size if size >= SMALLEST_GROUP else ALL)
