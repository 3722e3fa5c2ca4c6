"""Decides, from a float checkpoint's headers and the rules, what each layer becomes."""

import math
from dataclasses import replace

from qlinear.formats.tensors import DTYPES
from qlinear.hf.names import SaveNames
from qlinear.hf.survey import Survey
from qlinear.layers.floats import is_conv1d, weight_shape
from qlinear.models.rules import Rules
from qlinear.models.targets import select_layers
from qlinear.notices import Notices
from qlinear.offline.block import Target
from qlinear.offline.calibrate import calibrated_lists
from qlinear.offline.serving import vllm_obstacles
from qlinear.offline.source import FloatSource
from qlinear.offline.summary import LayerSummary, Summary
from qlinear.plain import SMALLEST_GROUP
from qlinear.scheme import ALL, Scheme


def make_plan(survey: Survey, source: FloatSource, rules: Rules, calibrated: bool) -> Summary:
    _, model, match = survey
    lists = tuple(f"{name}." for name in calibrated_lists(model))
    if calibrated and not lists:
        raise ValueError(f"calibration needs a model whose blocks take text, and {type(model).__name__} is not one")
    selection = select_layers(model, rules, SaveNames(model, source.whole).stored)
    if not calibrated:
        selection.require_dynamic()
    plan, skipped = Summary(notices=Notices(match.notices | selection.notices)), selection.skipped
    for name, choice in selection.choices().items():
        if not source.can_replace(f"{name}.weight"):
            skipped[name] = "transformers assembles it from other tensors"
            continue
        module, outside = model.get_submodule(name), not name.startswith(lists)
        if calibrated and outside:
            plan.notices.add("only the blocks are calibrated; these are rounded, with no static scale", name)
        ((stored, *_), _, part), (n, k) = source.places[f"{name}.weight"], weight_shape(module)
        entry = match.files.entries[stored]
        if part is None and entry.shape != module.weight.shape:  # a single expert's is known only now
            raise match.files.error(stored, f"is {entry}, but the config calls for {list(module.weight.shape)}")
        if choice.scheme.weights.is_fp4 and k % choice.scheme.group_size:
            skipped[name] = f"files in {choice.scheme.name} need K to be a multiple of {choice.scheme.group_size}"
            continue
        scheme = _in_whole_groups(choice.scheme, k, name, plan.notices)
        static = choice.is_static(calibrated) and not outside
        plan.layers[name] = LayerSummary(Target(scheme, static, DTYPES[entry.dtype]), n, k, is_conv1d(module))
    if not plan.layers:
        raise ValueError("no layer is left to quantize: " + "; ".join(sorted(set(skipped.values()))))
    for name, reason in skipped.items():
        plan.floats.add(reason, name)
    for name in (*match.unused, *match.kv_scales):
        plan.floats.add("not run here, and copied unchanged", name)

    plan.vllm = vllm_obstacles(survey, plan.layers)
    kept = (*match.floats.values(), *match.unused, *match.kv_scales)
    plan.bytes_after = sum(match.files.entries[stored].nbytes for stored in kept) + sum(
        layer.target.scheme.stored_bytes(layer.n, layer.k) - layer.n * layer.k * layer.target.dtype.itemsize
        for layer in plan.layers.values()
    )
    return plan


def _in_whole_groups(scheme: Scheme, k: int, name: str, notices: Notices) -> Scheme:
    """compressed-tensors has no short last group for integer weights."""
    if scheme.is_blockwise or scheme.group_size == ALL or k % scheme.group_size == 0:
        return scheme
    size = math.gcd(scheme.group_size, k)
    chosen = f"groups of {size}" if size >= SMALLEST_GROUP else "one scale per channel, which is less accurate"
    notices.add(f"groups of {scheme.group_size} do not divide K = {k}, so these layers get {chosen}", name)
    return replace(scheme, group_size=size if size >= SMALLEST_GROUP else ALL)
