"""The `qlinear` command."""

import argparse
import sys
import warnings
from collections.abc import Sequence

import torch

from qlinear.cli import bench, evaluate, generate, inspect, pack, quantize
from qlinear.hf import require_transformers
from qlinear.kernels.ops import KernelsUnavailableError

COMMANDS = {
    "quantize": quantize,
    "eval": evaluate,
    "generate": generate,
    "inspect": inspect,
    "pack": pack,
    "bench": bench,
}
EXTRAS = {"datasets": "eval", "lm_eval": "eval", "matplotlib": "chart"}  # module: its extra
EXTRAS |= dict.fromkeys(("accelerate", "pyarrow", "transformers"), "transformers")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="qlinear", description="Quantized linear layers for LLM inference.")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")
    for name, command in COMMANDS.items():
        command.add_arguments(subparsers.add_parser(name, help=command.__doc__, description=command.__doc__))
    args, unknown = parser.parse_known_args(argv)
    if unknown and "passed_on" not in args:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    args.passed_on = unknown
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(message, file=sys.stderr)  # type: ignore[assignment]
            if "checkpoint" in args:
                require_transformers()
            COMMANDS[args.command].run(args)
    except ModuleNotFoundError as error:
        if (module := str(error.name).partition(".")[0]) not in EXTRAS:
            raise
        sys.exit(f"qlinear: this needs {module}. Install it, or qlinear's [{EXTRAS[module]}] extra.")
    except (ValueError, OSError, ImportError, KernelsUnavailableError, torch.OutOfMemoryError) as error:
        sys.exit(f"qlinear: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
