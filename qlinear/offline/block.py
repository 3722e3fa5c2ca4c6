"""Calibrates one block, layer after layer, beside a float copy of itself."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qlinear.activations import activations_of
from qlinear.layers.floats import float_weight, is_conv1d
from qlinear.notices import Notices
from qlinear.number_types import Number
from qlinear.offline.sensitivity import Sensitivity, sensitivities
from qlinear.offline.stages import routed_inputs, shared_input, stages_of
from qlinear.offline.streams import Batch
from qlinear.plain import PlainLayer
from qlinear.quantize.gptq import Solver
from qlinear.quantize.rounding import quantize_weight
from qlinear.scheme import Scheme
from qlinear.weight import QuantizedWeight


class Target(NamedTuple):
    scheme: Scheme
    static: bool  # whether it gets a static activation range
    dtype: torch.dtype  # of the stored weight
    peak: float | None = None  # of all the weights that share its global scale

    def rounded(self, weight: Tensor) -> QuantizedWeight:
        return quantize_weight(weight, self.scheme, like=self.dtype, peak=self.peak)


class Result(NamedTuple):
    layer: PlainLayer
    weight_error: float
    output_error: float | None = None  # None without calibration tokens


def round_layer(weight: Tensor, target: Target) -> Result:
    quantized = target.rounded(weight)
    return Result(PlainLayer.from_scheme(quantized, target.scheme), _weight_error(weight, quantized.dequantize()))


def calibrate_block(
    block: nn.Module,
    twin: nn.Module,
    targets: Mapping[str, Target],
    batches: Sequence[Batch],
    uses_gradients: bool,
    notices: Notices,
) -> Iterator[tuple[str, Result]]:
    """Yields each target, by its name within the block. `twin` starts as the block's copy, and ends quantized."""
    waiting, stages = dict(targets), stages_of(twin, targets, batches[0].actual)
    dense = [name for stage in stages if not stage.is_routed for name in stage.names]
    known = _sensitivities(block, dense, batches, notices) if uses_gradients and dense else {}
    for names, is_routed in stages:
        # A power of two as the scale misses outlying weights, and making up for that on a few tokens spoils the rest.
        caps_tokens = any(targets[name].scheme.weights is Number.MXFP4 for name in names)
        for readers, moments, extent in (
            routed_inputs(twin, names, batches, caps_tokens)
            if is_routed
            else shared_input(block, twin, names, batches, caps_tokens, known)
        ):
            sums = (moments.hessian, *moments.drifts.values()) if moments else ()
            if not all(one.isfinite().all() for one in (extent, *sums)):
                raise ValueError(f"the calibration text gives NaN or infinity at the input of {readers[0]}")
            solver = Solver(moments) if moments else None
            for name in readers:
                layer, fisher = twin.get_submodule(name), known.pop(name, Sensitivity()).fisher
                result = _calibrate_layer(name, float_weight(layer), waiting.pop(name), solver, fisher, extent)
                imitate(layer, result.layer)
                yield name, result
    for name, target in waiting.items():  # no token came their way
        result = round_layer(float_weight(block.get_submodule(name)), target)
        imitate(twin.get_submodule(name), result.layer)
        yield name, result


def imitate(layer: Any, quantized: PlainLayer) -> None:
    """Makes a float layer compute what the quantized one will."""
    weight = quantized.weight.dequantize()
    layer.weight.data = weight.T if is_conv1d(layer) else weight
    if activations := quantized.activations:
        layer.register_forward_pre_hook(lambda _, inputs: activations.apply(inputs[0]))


def _sensitivities(
    block: nn.Module, names: list[str], batches: Sequence[Batch], notices: Notices
) -> dict[str, Sensitivity]:
    try:
        return sensitivities(block, names, [batch.exact for batch in batches])
    except RuntimeError as error:  # a model's code for inference need not have a backward pass
        cause = str(error).partition("\n")[0][:100]
        notices[f"gradients failed ({cause}), so such blocks are calibrated as at the default effort"] = [
            type(block).__name__
        ]
        return {}


def _calibrate_layer(
    name: str, weight: Tensor, target: Target, solver: Solver | None, fisher: Sequence[Tensor], extent: Tensor
) -> Result:
    """Without a solver, the weight is rounded."""
    scheme, dynamic = target.scheme, activations_of(target.scheme)
    if solver:
        quantized = solver.quantize(weight, scheme, target.dtype, target.peak, solver.moments.drifts.get(name), fisher)
    else:
        quantized = target.rounded(weight)
    static = dynamic.covering(*extent.tolist()) if dynamic and target.static else None
    plain, effective = PlainLayer.from_scheme(quantized, scheme, static), quantized.dequantize()
    return Result(plain, _weight_error(weight, effective), solver.output_error(weight, effective) if solver else None)


def _weight_error(weight: Tensor, quantized: Tensor) -> float:
    size = float(torch.linalg.vector_norm(weight, dtype=torch.promote_types(weight.dtype, torch.float32)))
    return float(torch.dist(quantized, weight)) / size if size else 0.0
