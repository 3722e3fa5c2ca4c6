"""Quantize a checkpoint, float or quantized, into the compressed-tensors format."""

import argparse
import warnings

import qlinear
from qlinear.cli import arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_checkpoint(parser, "MODEL")
    parser.add_argument("out", metavar="OUT", help="a new folder")
    arguments.add_layer_choice(parser, "the preset, w4a16 by default")
    parser.add_argument(
        "--calibration",
        metavar="FILE_OR_DATASET",
        help="text, JSON, CSV, Parquet, a data set as NAME[:CONFIG[:SPLIT]], or 'self' for text that the model writes. "
        "With it, GPTQ replaces rounding",
    )
    parser.add_argument("--effort", choices=["fast", "default", "best"], help="how long to calibrate")
    parser.add_argument(
        "--samples", type=arguments.positive, help="windows to calibrate on; default: 32, 128 or 512, by effort"
    )
    parser.add_argument("--seq-len", type=arguments.positive, help="tokens in each; default: 512")
    parser.add_argument(
        "--kv-cache", choices=["fp8"], help="also calibrate the scales that vLLM reads for such a cache"
    )
    parser.add_argument("--dry-run", action="store_true", help="show the plan, and write nothing")
    parser.add_argument("--layers", action="store_true", help="also show each layer's scheme and error")
    arguments.add_overwrite(parser)
    arguments.add_device(parser)


def run(args: argparse.Namespace) -> None:
    sizes = {key: value for key in ("effort", "samples", "seq_len") if (value := getattr(args, key))}
    if sizes and args.calibration is None:
        raise ValueError("--effort, --samples and --seq-len need --calibration")
    args.scheme = "w4a16" if args.scheme is None else args.scheme
    passed = ("calibration", "kv_cache", "device", "dry_run", "overwrite", "revision", "trust_remote_code")
    keywords = arguments.layer_choice(args) | sizes | {key: getattr(args, key) for key in passed}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "qlinear", module="qlinear.offline.quantize")  # the summary has them
        summary = qlinear.quantize_checkpoint(args.checkpoint, args.out, keywords.pop("scheme"), **keywords)
    print(*[summary.table()] * args.layers, summary, sep="\n\n")
