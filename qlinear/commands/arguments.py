"""Arguments that several commands take."""

import argparse

import torch

from qlinear.scheme import presets


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def add_checkpoint(parser: argparse.ArgumentParser, metavar: str = "CHECKPOINT") -> None:
    parser.add_argument("checkpoint", metavar=metavar, help="a folder or a hub name")
    parser.add_argument("--revision", help="a branch, tag or commit on the hub")
    parser.add_argument("--trust-remote-code", action="store_true", help="run the model code that comes with it")


def add_scheme(parser: argparse.ArgumentParser, purpose: str) -> None:
    parser.add_argument("--scheme", choices=presets(), metavar="SCHEME", help=f"{purpose}: {', '.join(presets())}")


def add_scheme_and_group_size(parser: argparse.ArgumentParser) -> None:
    add_scheme(parser, "quantize a float model to this preset, or give a quantized one its activations")
    parser.add_argument("--group-size", type=int, help="default: the preset's")


def check_group_size(args: argparse.Namespace) -> None:
    if args.group_size is not None and args.scheme is None:
        raise ValueError("--group-size needs --scheme")


def add_overwrite(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier OUT, once the new one is whole")


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", type=_device, help="default: cuda if there is a GPU, or else cpu")


def chosen_device(args: argparse.Namespace) -> torch.device:
    return args.device or torch.device("cuda" if torch.cuda.is_available() else "cpu")


def _device(text: str) -> torch.device:
    known = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if ("cuda:0" if text == "cuda" else text) not in known:
        raise argparse.ArgumentTypeError(f"{text!r} is not among this machine's devices: {', '.join(known)}")
    return torch.device(text)
