"""The rows of `qlinear inspect`'s table of quantized layers. Experts that run together share theirs."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from qlinear.kernels import expansion, expert_plans, plan
from qlinear.kernels.catalog import Gpu, shape_of
from qlinear.kernels.heuristic import choose_kernels
from qlinear.kernels.layout import SCOPES
from qlinear.kernels.packed import PackedLayer
from qlinear.layers.experts import QuantExperts
from qlinear.layers.grouped import outline_of, weight_obstacle
from qlinear.models.anatomy import top_k_of
from qlinear.notices import Notices


class Seen(NamedTuple):
    """A layer that was read, without its weight."""

    layer: PackedLayer
    size: int

    @classmethod
    def of(cls, layer: PackedLayer) -> "Seen":
        light: Any = {"codes": None, "groups": None, "channels": None}
        size = sum(tensor.nbytes for tensor in layer.packed.tensors().values())
        return cls(layer._replace(packed=layer.packed._replace(**light)), size)


def layer_rows(
    model: Any, seen: Mapping[str, Seen], gpu: Gpu, batches: Sequence[int], notices: Notices
) -> Iterator[list[str]]:
    waiting = dict(seen)
    for name, module in model.named_modules():
        if isinstance(module, QuantExperts):
            yield from _expert_rows(model, name, waiting, gpu, batches, notices)
        elif one := waiting.get(name):
            yield [name, *_describe(one.layer), mebibytes(one.size), *_kernel_names(one.layer, gpu, batches)]


def _kernel_names(layer: PackedLayer, gpu: Gpu, batches: Sequence[int]) -> list[str]:
    shape = shape_of(layer.packed.layout, layer.packed.width, gpu, has_order=layer.packed.columns is not None)
    ranges, expands_from = choose_kernels(gpu, shape), expansion.smallest_m(gpu, layer.packed.layout, shape)
    # Which of the two depends on the input's type and on the scales.
    either = (f"{expansion.NAME} or " if expands_from and m >= expands_from else "" for m in batches)
    return [first + plan.look_up(ranges, m).name for first, m in zip(either, batches, strict=True)]


def _expert_rows(
    model: Any, name: str, waiting: dict[str, Seen], gpu: Gpu, batches: Sequence[int], notices: Notices
) -> Iterator[list[str]]:
    """Takes the layers that it shows out of `waiting`."""
    block, outlines = model.get_submodule(name), {}
    for side in block.sides:
        parts = [[waiting.get(f"{name}.{expert}.{leaf}") for leaf in side] for expert in block.expert_names]
        packs = [[one.layer.packed for one in own if one] for own in parts]
        if cause := weight_obstacle(packs) if all(map(all, parts)) else "some are not quantized":
            notices.add(f"these experts run one at a time, which is many times slower, because {cause}", name)
        else:
            outlines[side] = outline_of(packs)
    pairs = [m * top_k_of(model, name) for m in batches]
    kernels = [expert_plans.kernel_names(gpu, list(outlines.values()), block.num_experts, count) for count in pairs]
    for position, side in enumerate(outlines):
        for leaf in side:
            layers = [waiting.pop(f"{name}.{expert}.{leaf}") for expert in block.expert_names]
            cells = *_describe(layers[0].layer), mebibytes(sum(one.size for one in layers))
            yield [f"{name}.{{0..{len(layers) - 1}}}.{leaf}", *cells, *(f"grouped {own[position]}" for own in kernels)]


def _describe(layer: PackedLayer) -> list[str]:
    layout = layer.packed.layout
    scope = "static" if layout.is_static else f"per {SCOPES[layout.scope]}"
    extras = [", zero points"] * (layout.zero_type and layer.scheme.name != "w4a16-asym")
    extras += [", act-order"] * (layer.packed.columns is not None)
    activations = f"{layout.inputs}, {scope}" if layout.inputs else "16-bit"
    return [f"{layout.n} x {layout.k}", "".join([str(layer.scheme), *extras]), activations]


def mebibytes(size: int) -> str:
    return f"{size / 2**20:.2f} MiB"
