"""Rearrange a quantized checkpoint for the kernels once, so that loading need not; or convert it, even to floats."""

import argparse
from pathlib import Path

from qlinear.cli import arguments
from qlinear.notices import left_behind
from qlinear.scheme import load_scheme


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_checkpoint(parser)
    parser.add_argument("out", metavar="OUT", type=Path, help="a new folder")
    parser.add_argument(
        "--to",
        choices=("packed", "compressed-tensors", "gptq", "mxfp4", "modelopt", "float"),
        default="packed",
        help="default: %(default)s",
    )
    arguments.add_scheme(parser, "store this preset's activations instead")
    arguments.add_overwrite(parser)
    arguments.add_device(parser)


def run(args: argparse.Namespace) -> None:
    from qlinear.hf.survey import survey
    from qlinear.offline.convert import convert

    source = survey(args.checkpoint, args.revision, args.trust_remote_code)
    scheme = args.scheme and load_scheme(args.scheme)
    size, left = convert(
        source, args.out, args.to, scheme, arguments.chosen_device(args), args.overwrite, args.trust_remote_code
    )
    print(f"Wrote {len(source.match.layers)} quantized layers to {args.out} as {args.to}: {size / 2**20:.1f} MiB")
    if left:
        print(left_behind(left))
    if args.to == "packed":
        print("Load it with qlinear.from_pretrained. Plain transformers refuses it.")
