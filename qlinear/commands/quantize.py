"""Turn a float checkpoint into a quantized one, in the compressed-tensors format."""

import argparse

import qlinear
from qlinear.commands import arguments
from qlinear.scheme import presets


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_checkpoint(parser, "MODEL")
    parser.add_argument("out", metavar="OUT", help="a new folder")
    parser.add_argument(
        "--config",
        default="w4a16",
        metavar="PRESET_OR_FILE",
        help=f"{', '.join(presets())}, or a TOML or JSON file; default: %(default)s",
    )
    parser.add_argument("--group-size", type=int, help="default: the scheme's; -1 is per channel")
    parser.add_argument(
        "--skip", nargs="+", action="extend", default=[], metavar="PATTERN", help="modules to leave float"
    )
    parser.add_argument(
        "--calibration",
        metavar="FILE_OR_DATASET",
        help="text, JSONL, or a data set as NAME[:CONFIG[:SPLIT]]. With it, GPTQ replaces rounding",
    )
    parser.add_argument("--samples", type=arguments.positive, help="windows to calibrate on; default: 32")
    parser.add_argument("--seq-len", type=arguments.positive, help="tokens in each; default: 512")
    parser.add_argument("--dry-run", action="store_true", help="show the plan, and write nothing")
    arguments.add_overwrite(parser)
    arguments.add_device(parser)


def run(args: argparse.Namespace) -> None:
    sizes = {key: value for key in ("samples", "seq_len") if (value := getattr(args, key))}
    if sizes and args.calibration is None:
        raise ValueError("--samples and --seq-len need --calibration")
    passed = ("group_size", "skip", "calibration", "device", "dry_run", "overwrite", "revision", "trust_remote_code")
    keywords = {key: getattr(args, key) for key in passed}
    print(qlinear.quantize_checkpoint(args.checkpoint, args.out, args.config, **sizes, **keywords))
