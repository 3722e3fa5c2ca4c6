"""Decides, from a float checkpoint's headers and the rules, what each layer becomes."""

import math
from dataclasses import replace

from qlinear.checkpoints.files import DTYPES
from qlinear.hf.describe import float_layers
from qlinear.hf.names import SaveNames
from qlinear.hf.survey import Survey
from qlinear.layers.floats import is_conv1d, weight_shape
from qlinear.models.rules import Rules
from qlinear.models.targets import select_layers
from qlinear.notices import Notices
from qlinear.offline.block import Target
from qlinear.offline.calibrate import decoder_blocks
from qlinear.offline.serving import ServedLayer, vllm_obstacles
from qlinear.offline.source import FloatSource
from qlinear.offline.summary import LayerSummary, Summary
from qlinear.plain import SMALLEST_GROUP
from qlinear.scheme import ALL, Scheme


def make_plan(survey: Survey, source: FloatSource, rules: Rules, calibrated: bool) -> Summary:
    _, model, match = survey
    blocks, usual = decoder_blocks(model), SaveNames(model)
    if calibrated and blocks is None:
        raise ValueError(f"calibration needs a decoder-only model, and {type(model).__name__} is not one")

    def stored_name(name: str) -> str:
        place = source.places.get(f"{name}.weight")
        return place.stored.rpartition(".")[0] if place and place.part is None else usual.stored(name)

    selection = select_layers(model, rules, stored_name)
    if not calibrated:
        selection.require_dynamic()
    plan, skipped = Summary(notices=Notices(match.notices | selection.notices)), selection.skipped
    for name, choice in selection.choices().items():
        if f"{name}.weight" not in source.places:
            skipped[name] = "transformers assembles it from other tensors"
            continue
        module, outside = model.get_submodule(name), not name.startswith(f"{blocks}.")
        if calibrated and outside:
            plan.notices.add("only the decoder's blocks are calibrated; these are rounded, with no static scale", name)
        (stored, part), (n, k) = source.places[f"{name}.weight"], weight_shape(module)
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
    for name in (*match.unused, *match.kv_scales):
        plan.floats.add("not run here, and copied unchanged", name)

    plan.vllm = serving_obstacles(survey, plan)
    plan.bytes_before = sum(entry.nbytes for entry in match.files.entries.values())
    kept = (*match.floats.values(), *match.unused, *match.kv_scales)
    plan.bytes_after = sum(match.files.entries[stored].nbytes for stored in kept) + sum(
        layer.target.scheme.stored_bytes(layer.n, layer.k) - layer.n * layer.k * layer.target.dtype.itemsize
        for layer in plan.layers.values()
    )
    return plan


def serving_obstacles(survey: Survey, plan: Summary) -> Notices:
    _, model, match = survey
    layers = {
        name: ServedLayer(one.target.scheme, one.target.static, one.n, one.k, is_conv1d(model.get_submodule(name)))
        for name, one in plan.layers.items()
    }
    found = vllm_obstacles(layers, float_layers(model, plan.layers))
    quantized = {name.rsplit(".", 2)[0] for name in layers}
    for stack in sorted({name.rpartition(".")[0] for name, _ in match.slices} - quantized):
        found.add(
            "float experts are stored stacked, which it reads for Qwen's and GLM's models but not for Mixtral or "
            "DeepSeek. For those, give them w8a16 instead of skipping them",
            stack,
        )
    return found


def _in_whole_groups(scheme: Scheme, k: int, name: str, notices: Notices) -> Scheme:
    """compressed-tensors has no short last group for integer weights."""
    if scheme.is_blockwise or scheme.group_size == ALL or k % scheme.group_size == 0:
        return scheme
    size = math.gcd(scheme.group_size, k)
    chosen = f"groups of {size}" if size >= SMALLEST_GROUP else "one scale per channel, which is less accurate"
    notices.add(f"groups of {scheme.group_size} do not divide K = {k}, so these layers get {chosen}", name)
    return replace(scheme, group_size=size if size >= SMALLEST_GROUP else ALL)
