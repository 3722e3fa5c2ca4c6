"""Show each layer's scheme, size and kernels, what stays float, and every problem. The weights are read and checked."""

import argparse
import sys
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from qlinear.cli import arguments
from qlinear.kernels import ops, plan
from qlinear.kernels.catalog import H100, Gpu, shape_of
from qlinear.kernels.heuristic import choose_kernels
from qlinear.kernels.layout import SCOPES
from qlinear.kernels.packed import PackedLayer
from qlinear.notices import table
from qlinear.scheme import load_scheme

if TYPE_CHECKING:
    from qlinear.hf.match import Match


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_checkpoint(parser)
    arguments.add_batches(parser, 1, 512)
    arguments.add_scheme(parser, "as loaded with this preset's activations")
    arguments.add_device(parser)


def run(args: argparse.Namespace) -> None:
    from qlinear.checkpoints.read import has_adapter
    from qlinear.hf.survey import survey

    checkpoint, model, match = survey(args.checkpoint, args.revision, args.trust_remote_code)
    device, scheme = arguments.chosen_device(args), args.scheme and load_scheme(args.scheme)
    if scheme:
        match.require_weights_of(scheme)
    gpu, gpu_name = _target(device)
    print(f"{checkpoint.name}: {type(model).__name__}, {checkpoint.reader.name if checkpoint.reader else 'float'}")

    rows, quantized_bytes = [], 0
    for name in filter(match.layers.__contains__, dict(model.named_modules())):
        with match.collecting():
            layer = match.layers[name].load(device, match.notices, scheme)
            match.layers[name].load_bias(device)
            size = sum(tensor.nbytes for tensor in layer.packed.tensors().values())
            quantized_bytes += size
            rows.append([name, *_describe(layer), _mebibytes(size), *_kernels(layer, gpu, args.batches)])
            if notice := plan.notice(gpu, layer.packed.layout):
                match.notices.add(notice.removeprefix("qlinear: ").removesuffix("."), name)
    for source in match.expanded.values():
        with match.collecting():
            source.load(device, match.notices)
    for stored in match.floats.values():
        with match.collecting():
            match.read_finite(stored)
    for stored in (*match.unused, *match.kv_scales):
        match.notices.add("these tensors are not run here", stored)
    if has_adapter(checkpoint):
        match.notices.add("an adapter lies beside the weights, and is loaded with them", checkpoint.name)
    if rows:
        print(f"\nQuantized: {len(rows)} layers, {_mebibytes(quantized_bytes)}. Kernels are those of {gpu_name}.")
        print(table([["layer", "N x K", "scheme", "activations", "size", *(f"M={m}" for m in args.batches)], *rows]))
    _print_floats(match)
    for title, lines in (("Notices", match.notices.lines()), ("Problems", match.problems)):
        print(f"\n{title}:" + ("".join(f"\n  {line}" for line in lines) or " none"))
    if match.problems:
        sys.exit(1)


def _target(device: torch.device) -> tuple[Gpu, str]:
    if device.type != "cuda":
        return H100, "an H100; a CPU runs the PyTorch reference"
    try:
        return ops.describe_gpu(device.index or 0), f"this {torch.cuda.get_device_name(device)}"
    except ops.KernelsUnavailableError as error:
        return H100, f"an H100; none runs here: {str(error).removesuffix('.')}"


def _describe(layer: PackedLayer) -> list[str]:
    layout = layer.packed.layout
    scope = "static" if layout.is_static else f"per {SCOPES[layout.scope]}"
    extras = [", zero points"] * (layout.zero_type and layer.scheme.name != "w4a16-asym")
    extras += [", act-order"] * (layer.packed.columns is not None)
    activations = f"{layout.inputs}, {scope}" if layout.inputs else "16-bit"
    return [f"{layout.n} x {layout.k}", "".join([str(layer.scheme), *extras]), activations]


def _kernels(layer: PackedLayer, gpu: Gpu, batches: Sequence[int]) -> list[str]:
    ranges = choose_kernels(gpu, shape_of(layer.packed.layout, layer.packed.width, gpu))
    return [plan.look_up(ranges, m).name for m in batches]


def _print_floats(match: "Match") -> None:
    """Matrices one by one, and the many norms and biases together."""
    entries = {stored: match.files.entries[stored] for stored in sorted(match.floats.values())}
    rows = [[name, str(entry), _mebibytes(entry.nbytes)] for name, entry in entries.items() if len(entry.shape) > 1]
    vectors = defaultdict(list)
    for entry in entries.values():
        if len(entry.shape) <= 1:
            vectors[entry.dtype].append(entry.nbytes)
    rows += [[f"{len(sizes)} norms and biases", dtype, _mebibytes(sum(sizes))] for dtype, sizes in vectors.items()]
    print(f"\nFloat: {len(entries)} tensors, {_mebibytes(sum(entry.nbytes for entry in entries.values()))}.")
    print(table(rows))


def _mebibytes(size: int) -> str:
    return f"{size / 2**20:.2f} MiB"
