"""Calibrates one decoder block, layer after layer, beside a float copy of itself."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qlinear.activations import activations_of
from qlinear.layers.experts import QuantExperts
from qlinear.layers.floats import float_weight, is_conv1d
from qlinear.number_types import Number
from qlinear.plain import PlainLayer
from qlinear.quantize.gptq import Moments, Solver
from qlinear.quantize.rounding import quantize_weight
from qlinear.scheme import Scheme
from qlinear.weight import QuantizedWeight

FEW_TOKENS = 256  # too few to show an expert's range


class Target(NamedTuple):
    scheme: Scheme
    static: bool  # whether it gets a static activation range
    dtype: torch.dtype  # of the stored weight
    peak: float | None = None  # of all the weights that share its global scale

    def quantize(self, weight: Tensor, solver: Solver | None = None) -> QuantizedWeight:
        quantize = solver.quantize if solver else quantize_weight
        return quantize(weight, self.scheme, like=self.dtype, peak=self.peak)


class Result(NamedTuple):
    layer: PlainLayer
    weight_error: float
    output_error: float | None = None  # None without calibration tokens


class HandedOn:
    """Among a block's arguments, it stands for the second result of the block before."""


@dataclass
class Stream:
    """What passes from block to block."""

    hidden: Tensor
    handed_on: Any = None

    def advance(self, hidden: Tensor, handed_on: Any = None, *_: Any) -> None:
        self.hidden.copy_(hidden)
        self.handed_on = handed_on


class Batch(NamedTuple):
    """A block's arguments. The stream comes twice: from the float model, and from the partly quantized one."""

    exact: Stream
    actual: Stream
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]


class _EnoughError(Exception):
    """Stops a block at the layer whose input is wanted."""


def round_layer(weight: Tensor, target: Target) -> Result:
    quantized = target.quantize(weight)
    return Result(PlainLayer.from_scheme(quantized, target.scheme), _weight_error(weight, quantized.dequantize()))


def calibrate_block(
    block: nn.Module, targets: Mapping[str, Target], batches: Sequence[Batch]
) -> Iterator[tuple[str, Result]]:
    """Yields each target, by its name within the block. Afterwards the batches hold the block's outputs."""
    twin, waiting = copy.deepcopy(block), dict(targets)
    for stage, routed in _stages(twin, targets, batches[0]):
        # A power of two as the scale misses outlying weights, and making up for that on a few tokens spoils the rest.
        caps_tokens = any(targets[name].scheme.weights is Number.MXFP4 for name in stage)
        gather = _routed_moments if routed else _moments
        for names, moments, extent in gather(block, twin, stage, batches, caps_tokens):
            if not extent.isfinite().all() or (moments and not moments.hessian.isfinite().all()):
                raise ValueError(f"the calibration text gives NaN or infinity at the input of {names[0]}")
            solver = Solver(moments) if moments else None
            for name in names:
                yield name, _calibrate_layer(twin.get_submodule(name), waiting.pop(name), solver, extent)
    for name, target in waiting.items():  # no token came their way
        yield name, round_layer(float_weight(block.get_submodule(name)), target)
    for batch in batches:
        for module, stream in ((block, batch.exact), (twin, batch.actual)):
            stream.advance(*run_block(module, stream, batch))


def _calibrate_layer(layer: Any, target: Target, solver: Solver | None, extent: Tensor) -> Result:
    """Leaves `layer` computing what the quantized one will. Without a solver, its weight is rounded."""
    weight, scheme = float_weight(layer), target.scheme
    quantized = target.quantize(weight, solver)
    dynamic, effective = activations_of(scheme), quantized.dequantize()
    static = dynamic.covering(*extent.tolist()) if dynamic and target.static else None
    plain = PlainLayer.from_scheme(quantized, scheme, static)
    result = Result(plain, _weight_error(weight, effective), solver.output_error(weight, effective) if solver else None)
    layer.weight.data = effective.T if is_conv1d(layer) else effective
    if activations := plain.activations:
        layer.register_forward_pre_hook(lambda _, inputs: activations.apply(inputs[0]))
    return result


def _stages(block: nn.Module, names: Iterable[str], batch: Batch) -> list[tuple[list[str], bool]]:
    """Layers that can be calibrated together, in the order in which they run, and whether they are experts."""
    owners = {name: ".".join(name.split(".")[:-2]) for name in names}
    routed = {name for name, owner in owners.items() if isinstance(block.get_submodule(owner), QuantExperts)}
    seen: dict[str, Tensor] = {}
    with _watching(block, owners, seen.setdefault):
        run_block(block, batch.actual, batch)
    stages: dict[Any, list[str]] = {}
    for name, x in seen.items():
        key = (owners[name], name.endswith("down_proj")) if name in routed else id(x)
        stages[key] = [*stages.get(key, ()), name]
    for name in sorted(routed - seen.keys()):  # a later batch may have tokens for them
        stages.setdefault((owners[name], name.endswith("down_proj")), []).append(name)
    return [(stage, stage[0] in routed) for stage in stages.values()]


def _moments(
    block: nn.Module, twin: nn.Module, stage: list[str], batches: Sequence[Batch], caps_tokens: bool
) -> Iterator[tuple[list[str], Moments, Tensor]]:
    """The layers, the moments of their common input, and its least and greatest value."""

    def input_in(module: nn.Module, stream: Stream, batch: Batch) -> Tensor | None:
        found = []

        def keep(_: str, x: Tensor) -> None:
            found.append(x)
            raise _EnoughError

        with _watching(module, stage[:1], keep), suppress(_EnoughError):
            run_block(module, stream, batch)
        return found[0] if found else None

    moments, extents = None, []
    for batch in batches:
        if (x := input_in(twin, batch.actual, batch)) is not None and x.numel():
            exact = input_in(block, batch.exact, batch)
            moments = moments or Moments(x.shape[-1], x.device, caps_tokens)
            # Behind a router, the two models may send different tokens.
            aligned = (
                exact is not None
                and exact.shape == x.shape
                and x.numel() // x.shape[-1] == batch.exact.hidden[..., 0].numel()
            )
            moments.add(x, exact if aligned else None)
            extents.append(torch.stack(x.aminmax()))
    if moments is not None:
        yield stage, moments, torch.stack(torch.cat(extents).aminmax())


def _routed_moments(
    block: nn.Module, twin: nn.Module, stage: list[str], batches: Sequence[Batch], caps_tokens: bool
) -> Iterator[tuple[list[str], Moments | None, Tensor]]:
    """Keeps the experts' inputs, which take far less room than a Hessian for each.

    An expert with few tokens, or none, gets the range of all the experts together.
    """
    by_expert: dict[str, list[str]] = {}
    for name in stage:
        by_expert.setdefault(name.rpartition(".")[0], []).append(name)
    inputs: dict[str, list[Tensor]] = {names[0]: [] for names in by_expert.values()}
    with _watching(twin, inputs, lambda name, x: inputs[name].append(x)):
        for batch in batches:
            run_block(twin, batch.actual, batch)
    if not (extents := [torch.stack(x.aminmax()) for parts in inputs.values() for x in parts]):
        return
    widest = torch.stack(torch.cat(extents).aminmax())
    for names in by_expert.values():
        if not (parts := inputs.pop(names[0])):
            yield names, None, widest
            continue
        x = torch.cat(parts)
        moments = Moments(x.shape[-1], x.device, caps_tokens)
        moments.add(x)
        yield names, moments, widest if len(x) < FEW_TOKENS else torch.stack(x.aminmax())


def _watching(block: nn.Module, names: Iterable[str], see: Callable[[str, Tensor], Any]) -> ExitStack:
    def hook(name: str) -> Callable[[nn.Module, tuple[Tensor, ...]], None]:
        return lambda _, inputs: (see(name, inputs[0]), None)[1]

    hooks = ExitStack()
    for name in names:
        hooks.enter_context(block.get_submodule(name).register_forward_pre_hook(hook(name)))
    return hooks


def run_block(block: nn.Module, stream: Stream, batch: Batch) -> tuple[Any, ...]:
    def given(value: Any) -> Any:
        return stream.handed_on if isinstance(value, HandedOn) else value

    keywords = {key: given(value) for key, value in batch.keywords.items()}
    output = block(stream.hidden.clone(), *map(given, batch.arguments), **keywords)  # some add to their input in place
    return output if isinstance(output, tuple) else (output,)


def _weight_error(weight: Tensor, quantized: Tensor) -> float:
    size = float(torch.linalg.vector_norm(weight, dtype=torch.promote_types(weight.dtype, torch.float32)))
    return float(torch.dist(quantized, weight)) / size if size else 0.0
