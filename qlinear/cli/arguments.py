"""Arguments that several commands take."""

import argparse
from contextlib import suppress
from typing import Any

import torch

from qlinear.scheme import presets

LAYER_CHOICE = ("scheme", "group_size", "skip", "include")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def at_least_zero(text: str) -> float:
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} must be a number, 0 or more, such as 0.02")


def add_batches(parser: argparse.ArgumentParser, *default: int) -> None:
    meaning = "numbers of tokens; default: %(default)s"
    parser.add_argument("--batches", nargs="+", type=positive, default=list(default), metavar="M", help=meaning)


def add_checkpoint(parser: argparse.ArgumentParser, metavar: str = "CHECKPOINT") -> None:
    parser.add_argument("checkpoint", metavar=metavar, help="a folder or a hub name")
    parser.add_argument("--revision", help="a branch, tag or commit on the hub")
    parser.add_argument("--trust-remote-code", action="store_true", help="run the model code that comes with it")


def add_scheme(parser: Any, purpose: str) -> None:
    parser.add_argument("--scheme", choices=presets(), metavar="SCHEME", help=f"{purpose}: {', '.join(presets())}")


def add_layer_choice(parser: argparse.ArgumentParser, purpose: str) -> None:
    """--scheme and --config both end up in `scheme`."""
    group = parser.add_mutually_exclusive_group()
    add_scheme(group, purpose)
    group.add_argument(
        "--config", dest="scheme", metavar="PRESET_OR_FILE", help="or a TOML or JSON file that gives schemes to layers"
    )
    parser.add_argument("--group-size", type=int, help="default: the scheme's; -1 is per channel")
    for flag, meaning in (("--skip", "modules to leave float"), ("--include", "more to quantize, such as lm_head")):
        parser.add_argument(flag, nargs="+", action="extend", metavar="PATTERN", help=meaning)


def layer_choice(args: argparse.Namespace) -> dict[str, Any]:
    """The keywords that were given."""
    given = {key: value for key in LAYER_CHOICE if (value := getattr(args, key)) is not None}
    if given and "scheme" not in given:
        raise ValueError(f"--{next(iter(given)).replace('_', '-')} needs --scheme or --config")
    return given


def add_loading(parser: argparse.ArgumentParser) -> None:
    add_layer_choice(parser, "quantize a float model to this preset, or give a quantized one its activations")
    parser.add_argument("--model-class", help="such as AutoModelForCausalLM; default: the one that the config names")


def add_overwrite(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--overwrite", action="store_true", help="replace the checkpoint in OUT, and no other file")


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", type=_device, help="default: cuda if there is a GPU, or else cpu")


def chosen_device(args: argparse.Namespace) -> torch.device:
    return args.device or torch.device("cuda" if torch.cuda.is_available() else "cpu")


def _device(text: str) -> torch.device:
    known = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if ("cuda:0" if text == "cuda" else text) not in known:
        raise argparse.ArgumentTypeError(f"{text!r} is not among this machine's devices: {', '.join(known)}")
    return torch.device(text)
