"""Runs lm-eval's own command line on a checkpoint, and keeps what a comparison needs."""

import gc
import hashlib
import itertools
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import lm_eval
import torch
from lm_eval.__main__ import cli_evaluate
from torch import Tensor

from qlinear.evaluate.divergence import logits_of
from qlinear.evaluate.local_tasks import local_task
from qlinear.hf.companions import needed_files
from qlinear.plugins.lm_eval import QlinearLM
from qlinear.scheme import OPTIONS

KL_TOKENS, KL_LENGTH = 8192, 512
# Those of a quantized model, and not of its baseline.
OWN_ARGUMENTS = ("scheme", "skip", "include", "model_class", "revision", "subfolder", *OPTIONS)
MODEL_FILES = ("*config.json", "*.safetensors", "*.bin", "*.py")


class Run(NamedTuple):
    results: dict[str, Any]
    texts: list[list[int]]  # tokens of the tasks' own requests
    logits: list[Tensor]  # on those


def run_harness(
    name: str,
    flags: Sequence[str],
    data_dir: Path | None = None,
    arguments: dict[str, Any] | None = None,
    with_logits: bool = False,
    is_baseline: bool = False,
) -> Run:
    """lm-eval parses `flags`, logs and prints as it always does. We step in only around its `simple_evaluate`."""
    runs, evaluate = [], lm_eval.simple_evaluate

    def evaluate_and_keep(**keywords: Any) -> Any:
        if keywords["model"] != "qlinear" or "pretrained" in keywords["model_args"]:
            raise ValueError("name the checkpoint as MODEL, not with --model or pretrained=")
        model_args = keywords["model_args"]  # changed in place, since lm-eval logs and prints it
        for key in OWN_ARGUMENTS if is_baseline else ():
            model_args.pop(key, None)
        model_args |= {"pretrained": name} | (arguments or {})
        if data_dir is not None:
            keywords["tasks"] = [local_task(task, data_dir) for task in keywords["tasks"]]
        settings = {key: keywords[key] for key in ("batch_size", "max_batch_size", "device")}
        with warnings.catch_warnings():
            if is_baseline:
                warnings.filterwarnings("ignore", "qlinear: .* was loaded with no quantized layer")
            try:
                model = QlinearLM.create_from_arg_obj(model_args, settings)
            except TypeError as error:
                if not any(key in str(error) for key in model_args.keys() - {"pretrained"}):
                    raise
                raise ValueError(f"in --model_args: {error}") from error
        if keywords["use_cache"]:  # whose entries do not say which model they came from
            keywords["use_cache"] += f"-{_fingerprint(model, model_args)}"
        results = evaluate(**keywords | {"model": model, "log_samples": keywords["log_samples"] or with_logits})
        if results is not None:  # as on all but the first of several processes
            texts = list(_request_tokens(results["samples"], model)) if with_logits else []
            runs.append(Run(dict(results), texts, list(logits_of(model.model, texts))))
            if not keywords["log_samples"]:
                results.pop("samples", None)
        return results

    command = ["lm-eval", "run", "--model", "qlinear", *flags]
    with mock.patch.object(sys, "argv", command), mock.patch.object(lm_eval, "simple_evaluate", evaluate_and_keep):
        cli_evaluate()
    gc.collect()
    torch.cuda.empty_cache()
    return runs[0] if runs else Run({"results": {}}, [], [])


def _fingerprint(model: QlinearLM, arguments: dict[str, Any]) -> str:
    """Changes with the checkpoint's files, even under the same name, and with the way that it is run."""
    folder = Path(str(model.checkpoint.fetch("config.json"))).parent
    files = [path for pattern in MODEL_FILES for path in folder.glob(pattern)] + needed_files(folder)
    files += [path for key in ("scheme", "tokenizer") if (path := Path(str(arguments.get(key))).expanduser()).exists()]
    stamps = [(str(path.resolve()), path.stat().st_size, path.stat().st_ctime_ns) for path in sorted(set(files))]
    return hashlib.sha256(repr((stamps, sorted(arguments.items()), model.device.type)).encode()).hexdigest()[:16]


def _request_tokens(samples: dict[str, list[dict[str, Any]]], model: Any) -> Iterator[list[int]]:
    """The tasks take turns, until there are enough tokens."""
    turns = itertools.chain.from_iterable(itertools.zip_longest(*samples.values()))
    texts = ("".join(part for part in one["arguments"][0] if isinstance(part, str)) for one in turns if one)
    total = 0
    for text in dict.fromkeys(texts):
        if total >= KL_TOKENS:
            return
        tokens = model.tok_encode(text[: 16 * KL_LENGTH])[: min(KL_LENGTH, model.max_length)]
        if len(tokens) > 1:
            total += len(tokens) - 1
            yield tokens
