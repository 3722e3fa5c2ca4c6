"""The `qlinear` command."""

import argparse
import json
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from qlinear.bench.measure import HEADING, Row, measure, model_shapes
from qlinear.kernels.ops import KernelsUnavailableError
from qlinear.scheme import load_scheme, presets

LLAMA_8B_SHAPES = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]
EXTRAS = {"matplotlib": "chart", "transformers": "transformers"}  # module: the extra that installs it


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="qlinear", description="Quantized linear layers for LLM inference.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    _add_bench(commands.add_parser("bench", help="error, time, GB/s and TFLOPS on this GPU, beside bf16"))
    args = parser.parse_args(argv)
    try:
        args.run(args)
    except ModuleNotFoundError as error:
        if (module := str(error.name).partition(".")[0]) not in EXTRAS:
            raise
        sys.exit(f"qlinear: this needs {module}. Install it, or qlinear's [{EXTRAS[module]}] extra.")
    except (ValueError, OSError, KernelsUnavailableError, torch.OutOfMemoryError) as error:
        sys.exit(f"qlinear: {error}")


def _add_bench(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--shapes", nargs="+", type=_shape, default=LLAMA_8B_SHAPES, metavar="NxK", help="default: Llama-3 8B's layers"
    )
    source.add_argument("--model", help="take the shapes from this model's config (a hub name or a folder)")
    parser.add_argument(
        "--schemes",
        nargs="+",
        choices=presets(),
        default=list(presets()),
        metavar="SCHEME",
        help=f"default: all of {', '.join(presets())}",
    )
    parser.add_argument("--group-size", type=int, help="default: each preset's")
    parser.add_argument(
        "--batches", nargs="+", type=_positive, default=[1, 16, 128, 4096], metavar="M", help="default: %(default)s"
    )
    parser.add_argument(
        "--spaced", action="store_true", help="put a tiny ordinary kernel before each call, as a model does"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the rows")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="save a chart, as .png, .svg or .pdf")
    parser.set_defaults(run=_bench)


def _bench(args: argparse.Namespace) -> None:
    schemes = [load_scheme(name, group_size=args.group_size) for name in args.schemes]
    for path in filter(None, (args.json, args.chart)):
        if path.is_dir() or not path.parent.is_dir():
            raise ValueError(f"cannot write {path}: it must be a file in a folder that exists")
    if args.chart:
        from qlinear.bench import chart

        chart.check_format(args.chart)
    shapes = model_shapes(args.model) if args.model else args.shapes
    if not torch.cuda.is_available():
        raise ValueError("bench times the CUDA kernels, and torch sees no CUDA GPU")

    machine = f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    print(machine, HEADING, sep="\n")
    rows: list[Row] = []
    for n, k in shapes:
        for row in measure(schemes, n, k, args.batches, args.spaced):
            print(row, flush=True)
            rows.append(row)
        if args.json:  # after every shape, so that an interrupt keeps what was measured
            settings = {"machine": machine, "group_size": args.group_size, "spaced": args.spaced}
            args.json.write_text(json.dumps(settings | {"rows": [row._asdict() for row in rows]}) + "\n")
    if args.chart:
        chart.save_chart(rows, machine, args.chart)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _shape(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d+)[xX](\d+)", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a shape such as 4096x14336")
    return _positive(match[1]), _positive(match[2])
