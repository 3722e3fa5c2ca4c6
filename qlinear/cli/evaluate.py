"""Run lm-eval's tasks on a checkpoint, optionally beside its float original. Other flags go to lm-eval."""

import argparse
import sys
from pathlib import Path

from qlinear.cli import arguments
from qlinear.cli.arguments import at_least_zero

TOO_FAR = 3  # the exit status; 1 and 2 mean that the run itself failed


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.allow_abbrev = False  # or it would take some of lm-eval's flags for its own
    parser.set_defaults(passed_on=[])
    arguments.add_checkpoint(parser, "MODEL")
    parser.add_argument(
        "--tasks", nargs="+", action="extend", required=True, help="such as gsm8k,lambada_openai,wikitext"
    )
    parser.add_argument("--data-dir", type=Path, help="local files in place of the hub's data sets")
    parser.add_argument("--baseline", metavar="FLOAT", help="also run this model, and show differences and KL")
    worse = f"exit with {TOO_FAR} if any metric is worse by more than this share of the baseline's, such as 0.02"
    parser.add_argument("--max-drop", type=at_least_zero, metavar="SHARE", help=worse)
    parser.add_argument("--max-kl", type=at_least_zero, metavar="NATS", help=f"exit with {TOO_FAR} if KL is above this")
    arguments.add_loading(parser)
    arguments.add_device(parser)


def run(args: argparse.Namespace) -> None:
    from qlinear.checkpoints.read import open_checkpoint, safetensors_of
    from qlinear.evaluate.comparison import compare, comparison_table
    from qlinear.evaluate.divergence import divergence
    from qlinear.evaluate.run import run_harness

    if args.baseline is None and (args.max_drop is not None or args.max_kl is not None):
        raise ValueError("--max-drop and --max-kl need --baseline")
    own = arguments.layer_choice(args)
    own |= {key: value for key in ("revision", "model_class") if (value := getattr(args, key)) is not None}
    if args.baseline is not None:  # so that a bad one does not wait for the first run to end
        original = open_checkpoint(args.baseline)
        if not any(key in flag for flag in args.passed_on for key in ("use_safetensors", "variant")):
            safetensors_of(original)
    flags = ["--tasks", *args.tasks, "--device", str(arguments.chosen_device(args)), *args.passed_on]
    flags += ["--trust_remote_code"] * args.trust_remote_code
    quantized = run_harness(args.checkpoint, flags, args.data_dir, own, with_logits=args.baseline is not None)
    if args.baseline is None:
        return

    baseline = run_harness(args.baseline, flags, args.data_dir, with_logits=True, is_baseline=True)
    if not quantized.results["results"]:
        return
    rows = list(compare(baseline.results, quantized.results))
    print(f"\n{args.checkpoint} against {args.baseline}\n{comparison_table(rows)}")
    if args.max_drop is not None and not rows:
        raise ValueError("the run gave no metric, so --max-drop has nothing to check")
    if not baseline.texts:
        raise ValueError("there is no KL, since no request has two tokens")
    if baseline.texts != quantized.texts or baseline.logits[0].shape != quantized.logits[0].shape:
        raise ValueError("there is no KL, since the two models do not share a vocabulary")
    gap = divergence(baseline.logits, quantized.logits)
    print(f"KL from the baseline: {gap}")

    # Written so that NaN fails.
    failures = [
        f"{row.task} {row.metric} is worse by {row.drop:.2%}, over {args.max_drop:.2%}"
        for row in rows
        if args.max_drop is not None and not row.drop <= args.max_drop
    ]
    if args.max_kl is not None and not gap.kl <= args.max_kl:
        failures.append(f"KL is {gap.kl:.4f}, over {args.max_kl}")
    if failures:
        print(*(f"qlinear: {failure}" for failure in failures), sep="\n", file=sys.stderr)
        sys.exit(TOO_FAR)
