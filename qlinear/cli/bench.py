"""Measure error, time, GB/s and TFLOPS on this GPU, beside bf16 and PyTorch's own kernels."""

import argparse
import json
import re
from pathlib import Path
from typing import Any

import torch

from qlinear.bench import experts
from qlinear.bench.measure import HEADING, measure, model_shapes
from qlinear.cli.arguments import add_batches, positive
from qlinear.kernels.experts import MOST_EXPERTS
from qlinear.scheme import load_scheme, presets

LLAMA_8B_SHAPES = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--shapes", nargs="+", type=_shape, default=LLAMA_8B_SHAPES, metavar="NxK", help="default: Llama-3 8B's layers"
    )
    source.add_argument(
        "--experts", nargs="+", type=_block, metavar="ExKxHxI", help="MoE blocks: experts x top-k x hidden x inner"
    )
    source.add_argument("--model", help="take the shapes from this model's config (a hub name or a folder)")
    usual = f"default: all of {', '.join(presets())}; with --group-size, those that take any"
    parser.add_argument("--schemes", nargs="+", choices=presets(), metavar="SCHEME", help=usual)
    parser.add_argument("--group-size", type=int, help="default: each preset's")
    add_batches(parser, 1, 16, 128, 4096)
    parser.add_argument(
        "--spaced", action="store_true", help="put a tiny ordinary kernel before each call, as a model does"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the rows")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="save a chart, as .png, .svg or .pdf")


def run(args: argparse.Namespace) -> None:
    resizable = [name for name, one in presets().items() if not (one.is_blockwise or one.weights.is_fp4)]
    names = args.schemes or (resizable if args.group_size else presets())
    schemes = [load_scheme(name, group_size=args.group_size) for name in names]
    for path in filter(None, (args.json, args.chart)):
        if path.is_dir() or not path.parent.is_dir():
            raise ValueError(f"cannot write {path}: it must be a file in a folder that exists")
    if args.chart:
        from qlinear.bench import chart

        chart.check_format(args.chart)
    shapes, blocks = (
        model_shapes(args.model) if args.model else ([], args.experts) if args.experts else (args.shapes, [])
    )
    if not torch.cuda.is_available():
        raise ValueError("bench times the CUDA kernels, and torch sees no CUDA GPU")

    machine = f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    settings = {"machine": machine, "group_size": args.group_size, "spaced": args.spaced}
    print(machine)
    tables: dict[str, list[Any]] = {"rows": [], "experts": []}
    for key, heading, runs in (
        ("rows", HEADING, [measure(schemes, n, k, args.batches, args.spaced) for n, k in shapes]),
        ("experts", experts.HEADING, [experts.measure(schemes, one, args.batches, args.spaced) for one in blocks]),
    ):
        if runs:
            print(heading)
        for rows in runs:
            for row in rows:
                print(row, flush=True)
                tables[key].append(row)
            if args.json:  # after every shape, so that an interrupt keeps what was measured
                saved = {name: [row._asdict() for row in table] for name, table in tables.items()}
                args.json.write_text(json.dumps(settings | saved) + "\n")
    if args.chart:
        chart.save_chart(tables["rows"] + tables["experts"], machine, args.chart)


def _block(text: str) -> experts.Sizes:
    if not re.fullmatch(r"\d+([xX]\d+){3}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not experts x top-k x hidden x inner, such as 128x8x2048x768")
    sizes = experts.Sizes(*map(positive, text.lower().split("x")))
    if not sizes.top_k <= sizes.experts <= MOST_EXPERTS:
        raise argparse.ArgumentTypeError(f"{text!r} must have from top-k to {MOST_EXPERTS} experts")
    return sizes


def _shape(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d+)[xX](\d+)", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a shape such as 4096x14336")
    return positive(match[1]), positive(match[2])
