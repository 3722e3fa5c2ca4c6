"""`qlinear.quantize_checkpoint`: from any checkpoint to a compressed-tensors one, without ever holding either."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.utils.logging import tqdm

from qlinear.checkpoints.folders import check_target
from qlinear.checkpoints.read import refuse_adapter
from qlinear.corpus.windows import Calibration, calibration_windows
from qlinear.formats.compressed_tensors_writer import CompressedTensorsWriter
from qlinear.formats.fusion import sharing_global_scales
from qlinear.formats.gpt_oss import GptOssWriter
from qlinear.formats.kv_cache import STATIC_FP8, KvCache
from qlinear.hf.companions import has_tokenizer
from qlinear.hf.gpt_oss import fits_own_format
from qlinear.hf.names import SaveNames
from qlinear.hf.survey import Survey, survey
from qlinear.hf.tokenizer import load_tokenizer
from qlinear.kernels.tiling import channel_exponents
from qlinear.models.rules import Patterns, load_rules
from qlinear.offline.block import Result, round_layer
from qlinear.offline.calibrate import EFFORTS, Calibrator
from qlinear.offline.dequantized import dequantized
from qlinear.offline.kv_scales import require_watchable
from qlinear.offline.own_text import SELF, can_write, own_windows
from qlinear.offline.plan import make_plan
from qlinear.offline.progress import keeping_progress
from qlinear.offline.rewrite import rewrite
from qlinear.offline.serving import vllm_obstacles
from qlinear.offline.source import FloatSource, block_of
from qlinear.offline.summary import Summary
from qlinear.quantize.fp4_rounding import peak_of


@torch.no_grad()
def quantize_checkpoint(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    config: str | os.PathLike[str] = "w4a16",
    *,
    group_size: int | None = None,
    skip: Patterns = (),
    include: Patterns = (),
    calibration: Calibration | None = None,
    effort: str = "default",
    samples: int | None = None,
    seq_len: int = 512,
    kv_cache: str | None = None,
    device: str | torch.device | None = None,
    dry_run: bool = False,
    overwrite: bool = False,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> Summary:
    """Quantizes a checkpoint into a new compressed-tensors folder, and returns a printable summary.

    Args:
        model: a folder or a hub name. A quantized one counts as the floats that it stands for.
        out: a new or empty folder, or with `overwrite` an earlier checkpoint. It appears whole or not at all.
        config: a preset's name, or a TOML or JSON file that gives schemes to layers.
        group_size: in place of the scheme's.
        skip: more modules to leave float, as in `quantize_model`.
        include: modules to quantize beside the blocks, such as "lm_head".
        calibration: a file of text or records, a data set's name, or texts or chats; or "self", for text that the model
            writes. Without it, weights are rounded. An interrupted calibration resumes at its last finished block.
        effort: "fast", "default" or "best": how much time to spend on calibrating.
        samples: how many windows of `seq_len` tokens to calibrate on, in place of the effort's 32, 128 or 512.
        kv_cache: "fp8" also calibrates the scales that vLLM reads for such a cache.
        device: where to compute. Default: the GPU, if there is one.
        dry_run: only return the plan.
    """
    samples = _checked_samples(calibration is not None, effort, samples, seq_len, kv_cache)
    device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    rules, target = load_rules(config, skip, include, group_size=group_size), Path(out).expanduser()
    check_target(target, overwrite, Path(model).expanduser())
    found = survey(os.fspath(model), revision, trust_remote_code)
    refuse_adapter(found.checkpoint)
    found.match.raise_first_problem()
    stored = found.match.files
    if earlier := found.checkpoint.reader if found.match.layers or found.match.expanded else None:
        found = dequantized(found, device, trust_remote_code)
        found.match.notices.add(
            f"the source is quantized already ({earlier.name}), so its error adds to that shown here, which is "
            "measured from its weights. Where the float model exists, start from that",
            found.checkpoint.name,
        )
    if kv_cache:
        require_watchable(found.model)
        found.match.kv_scales.clear()
    source = FloatSource(found)
    plan = make_plan(found, source, rules, calibration is not None)
    plan.bytes_before = sum(entry.nbytes for entry in stored.entries.values())
    plan.could_calibrate_itself = calibration is None and can_write(found.model)
    text = None if calibration is None else _windows(found, plan, calibration, samples, seq_len, trust_remote_code)
    if dry_run:
        return plan

    with keeping_progress(target) as progress:
        calibrator = None
        if text is not None:
            files = [
                (path.resolve(), path.stat().st_size, path.stat().st_mtime_ns) for path in {*stored.paths.values()}
            ]
            progress.depend_on(sorted(files), found.checkpoint.config.values, samples, seq_len)
            windows = text if isinstance(text, Tensor) else progress.once("text", lambda: text(device))
            progress.depend_on(windows.tolist(), effort, {name: layer.target for name, layer in plan.layers.items()})
            kv_scales = dict[str, Tensor]() if kv_cache else None
            calibrator = Calibrator(source, windows, EFFORTS[effort], device, progress, plan.notices, kv_scales)
        _write(found, source, plan, calibrator, device, target, overwrite)
    plan.vllm = vllm_obstacles(found, plan.layers)  # a layer may have been left without its static scale
    plan.written, plan.has_tokenizer, plan.resumed = str(target), has_tokenizer(target), progress.resumed
    plan.notices.warn()
    return plan


def _checked_samples(is_calibrated: bool, effort: str, samples: int | None, seq_len: int, kv_cache: str | None) -> int:
    if effort not in EFFORTS:
        raise ValueError(f"effort must be one of {', '.join(EFFORTS)}, not {effort!r}")
    samples = EFFORTS[effort].samples if samples is None else samples
    if samples < 1 or seq_len < 2:
        raise ValueError(f"samples must be at least 1 and seq_len at least 2, not {samples} and {seq_len}")
    if kv_cache not in (None, "fp8"):
        raise ValueError(f"kv_cache must be 'fp8' or None, not {kv_cache!r}")
    if not is_calibrated and (kv_cache or effort != "default"):
        raise ValueError(f"an effort, and the scales of a KV cache, need calibration text; {SELF!r} will do")
    return samples


def _write(
    found: Survey,
    source: FloatSource,
    plan: Summary,
    calibrator: Calibrator | None,
    device: torch.device,
    target: Path,
    overwrite: bool,
) -> None:
    kinds = {name: layer.target.scheme.weights for name, layer in plan.layers.items()}
    writer = GptOssWriter() if fits_own_format(found.model, kinds) else CompressedTensorsWriter()
    names = SaveNames(found.model, source.whole)
    replaced, float_experts = _replaced(found.model, source, plan)
    kv_scales = calibrator.kv_scales if calibrator else None
    cache = None if kv_scales is None else KvCache({}, STATIC_FP8, {})

    def tensors() -> Iterator[tuple[str, Tensor]]:
        results = _results(found, source, plan, calibrator, device)
        for name, result in tqdm(results, desc="Quantizing", total=len(plan.layers), unit="layer"):
            plan.layers[name].weight_error, plan.layers[name].output_error = result.weight_error, result.output_error
            if result.layer.kind.is_integer and not result.layer.is_blockwise:
                # Raises for weights too large to load again.
                channel_exponents(result.layer.weight.scales, result.layer.weight.zeros, result.layer.kind.bits)
            yield from writer.write(names.stored(name), result.layer).items()
        for name in float_experts:
            module, _, role = name.rpartition(".")
            yield f"{names.stored(module)}.{role}", source.read(name)
        if cache and kv_scales:
            cache.scales.update({names.beside(name): scale for name, scale in kv_scales.items()})

    plan.bytes_after, plan.left = rewrite(
        found, target, overwrite, writer, kinds, source.whole, tensors(), replaced, plan.notices, cache
    )


def _windows(
    found: Survey, plan: Summary, text: Calibration, samples: int, seq_len: int, trusted: bool
) -> Tensor | Callable[[torch.device], Tensor]:
    """Or, since a dry run should not wait for that, what has the model write them."""
    config = found.model.config.get_text_config()
    if seq_len > (positions := getattr(config, "max_position_embeddings", None) or seq_len):
        plan.notices.add(
            f"windows have {positions} tokens, not {seq_len}, since that is all it takes", found.checkpoint.name
        )
    tokenizer = load_tokenizer(found.checkpoint.name, found.model.config, trusted, **found.checkpoint.hub)
    if isinstance(text, str) and text == SELF:
        if not can_write(found.model):
            raise ValueError(f"{type(found.model).__name__} writes no text of its own, so calibrate it on a file")
        return partial(own_windows, found.checkpoint, trusted, tokenizer, samples, min(seq_len, positions))
    windows = calibration_windows(text, tokenizer, samples, min(seq_len, positions), plan.notices)
    if int(windows.max()) >= config.vocab_size:
        raise ValueError(f"the tokenizer gives token {int(windows.max())}, but the model has only {config.vocab_size}")
    return windows


def _results(
    found: Survey, source: FloatSource, plan: Summary, calibrator: Calibrator | None, device: torch.device
) -> Iterator[tuple[str, Result]]:
    waiting = {name: layer.target for name, layer in plan.layers.items()}
    for names in sharing_global_scales({name: target.scheme for name, target in waiting.items()}):
        peak = max(peak_of(source.read(f"{name}.weight")) for name in names)
        waiting |= {name: waiting[name]._replace(peak=peak) for name in names}

    def weight_of(name: str) -> Tensor:
        weight = source.read(f"{name}.weight").to(device)
        return weight.T if plan.layers[name].is_conv1d else weight

    if calibrator:
        for name, result in calibrator.layers(found.model, dict(waiting)):
            del waiting[name]
            if result.output_error is None:
                target, activations = plan.layers[name].target, result.layer.activations
                static = activations is not None and activations.static is not None
                scale = "the widest static scale of their block's experts" if static else "no static scale"
                plan.notices.add(f"no calibration token reached these, so they are rounded, with {scale}", name)
                plan.layers[name].target = target._replace(static=static)
            yield name, result
    yield from ((name, round_layer(weight_of(name), target)) for name, target in waiting.items())


def _replaced(model: Any, source: FloatSource, plan: Summary) -> tuple[set[str], list[str]]:
    """The stored tensors that are quantized, at least in part; and the float experts that this leaves of stacks."""
    weights = {f"{name}.weight" for name in plan.layers}
    # Beside quantized layers, plain transformers reads Llama 4's experts only one by one.
    singly = {name for name in source.stacks if not model.get_submodule(name).stacking.is_declared}
    slices = source.slices_beside([name for name in source.places if name in weights or block_of(name) in singly])
    stored = {stored for name in (*weights, *slices) for stored in source.places[name].stored}
    return stored, [name for name in slices if name not in weights]
