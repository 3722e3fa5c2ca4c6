"""Show each layer's scheme, size and kernels, what stays float, and every problem. The weights are read and checked."""

import argparse
import sys
from collections import defaultdict
from typing import TYPE_CHECKING

import torch

from qlinear.cli import arguments
from qlinear.cli.layer_table import Seen, layer_rows, mebibytes
from qlinear.kernels import ops, plan
from qlinear.kernels.catalog import H100, Gpu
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

    seen = {}
    for name in filter(match.layers.__contains__, dict(model.named_modules())):
        with match.collecting():
            layer = match.layers[name].load(device, match.notices, scheme)
            match.layers[name].load_bias(device)
            seen[name] = Seen.of(layer)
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
    if rows := list(layer_rows(model, seen, gpu, args.batches, match.notices)):
        quantized_bytes = sum(one.size for one in seen.values())
        print(f"\nQuantized: {len(seen)} layers, {mebibytes(quantized_bytes)}. Kernels are those of {gpu_name}.")
        print(table([["layer", "N x K", "scheme", "activations", "size", *(f"M={m}" for m in args.batches)], *rows]))
    _print_floats(match)
    for title, lines in (("Notices", match.notices.lines()), ("Problems", match.problems)):
        print(f"\n{title}:" + ("".join(f"\n  {line}" for line in lines) or " none"))
    if match.problems:
        sys.exit(1)


def _target(device: torch.device) -> tuple[Gpu, str]:
    if device.type != "cuda":
        return H100, "an H100; a CPU has kernels of its own"
    try:
        return ops.describe_gpu(device.index or 0), f"this {torch.cuda.get_device_name(device)}"
    except ops.KernelsUnavailableError as error:
        return H100, f"an H100; none runs here: {str(error).removesuffix('.')}"


def _print_floats(match: "Match") -> None:
    """Matrices one by one, and the many norms and biases together."""
    entries = {stored: match.files.entries[stored] for stored in sorted(match.floats.values())}
    rows = [[name, str(entry), mebibytes(entry.nbytes)] for name, entry in entries.items() if len(entry.shape) > 1]
    vectors = defaultdict(list)
    for entry in entries.values():
        if len(entry.shape) <= 1:
            vectors[entry.dtype].append(entry.nbytes)
    rows += [[f"{len(sizes)} norms and biases", dtype, mebibytes(sum(sizes))] for dtype, sizes in vectors.items()]
    print(f"\nFloat: {len(entries)} tensors, {mebibytes(sum(entry.nbytes for entry in entries.values()))}.")
    print(table(rows))
