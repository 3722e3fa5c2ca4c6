"""`qlinear.quantize_checkpoint`: from a float checkpoint to a compressed-tensors one, without ever holding either."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor
from transformers.utils.logging import tqdm

from qlinear.formats.compressed_tensors_writer import CompressedTensorsWriter
from qlinear.formats.packed import PackedLayer
from qlinear.formats.registry import stored_tensors
from qlinear.formats.shards import check_target, new_folder, write_shards
from qlinear.formats.stored import Writer
from qlinear.integrations.blueprint import load_tokenizer
from qlinear.integrations.calibrating import calibrated_layers
from qlinear.integrations.converting import copy_companions, describe_folder
from qlinear.integrations.float_source import FloatSource
from qlinear.integrations.naming import stored_names
from qlinear.integrations.planning import make_plan, serving_obstacles
from qlinear.integrations.saving import float_layers
from qlinear.integrations.survey import Survey, survey
from qlinear.quantize.blocks import Result, round_layer
from qlinear.quantize.corpus import Calibration, calibration_windows
from qlinear.quantize.linears import is_conv1d
from qlinear.quantize.rules import load_rules
from qlinear.quantize.summary import Summary


@torch.no_grad()
def quantize_checkpoint(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    config: str | os.PathLike[str] = "w4a16",
    *,
    group_size: int | None = None,
    skip: str | Iterable[str] = (),
    calibration: Calibration | None = None,
    samples: int = 32,
    seq_len: int = 512,
    device: str | torch.device | None = None,
    dry_run: bool = False,
    overwrite: bool = False,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> Summary:
    """Quantizes a float checkpoint into a new compressed-tensors folder, and returns a printable summary.

    Args:
        model: a folder or a hub name.
        out: a new or empty folder, or with `overwrite` an earlier checkpoint. It appears whole or not at all.
        config: a preset's name, or a TOML or JSON file that gives schemes to layers.
        group_size: in place of the scheme's.
        skip: more modules to leave float, as in `quantize_model`.
        calibration: a text or JSONL file, a data set's name, or texts or chats. Without it, weights are rounded.
        samples: how many windows of `seq_len` tokens to calibrate on.
        device: where to compute. Default: the GPU, if there is one.
        dry_run: only return the plan.
    """
    if samples < 1 or seq_len < 2:
        raise ValueError(f"samples must be at least 1 and seq_len at least 2, not {samples} and {seq_len}")
    rules, target = load_rules(config, group_size, [skip] if isinstance(skip, str) else skip), Path(out).expanduser()
    check_target(target, overwrite, Path(model).expanduser())
    found = survey(os.fspath(model), revision, trust_remote_code)
    if found.checkpoint.reader is not None:
        raise ValueError(f"{model} is quantized already ({found.checkpoint.reader.name}); start from the float model")
    found.match.raise_first_problem()
    source = FloatSource(found)
    plan = make_plan(found, source, rules, calibration is not None)
    windows = None if calibration is None else _windows(found, plan, calibration, samples, seq_len, trust_remote_code)
    if dry_run:
        return plan

    device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    whole = {name: place.stored for name, place in source.places.items() if place.part is None}
    writer, names = CompressedTensorsWriter(), stored_names(found.model, float_layers(found.model, ()), whole)
    floats = {names[name]: name for name in float_layers(found.model, plan.layers)}
    with new_folder(target, overwrite) as folder:
        copy_companions(found.checkpoint, folder, plan.notices)  # first, so that a failure here costs no work
        results = _results(found, source, plan, windows, device)
        plan.bytes_after = write_shards(folder, _tensors(found, source, plan, names, writer, results))
        settings = writer.settings(list(floats), floats | {names[name]: name for name in plan.layers})
        describe_folder(found, folder, settings, writer, plan.notices)
    plan.vllm = serving_obstacles(found.model, plan)  # an expert may have been left without its static scale
    plan.written = str(target)
    return plan


def _windows(found: Survey, plan: Summary, text: Calibration, samples: int, seq_len: int, trusted: bool) -> Tensor:
    config = found.model.config.get_text_config()
    if seq_len > (positions := getattr(config, "max_position_embeddings", None) or seq_len):
        plan.notices.add(
            f"windows have {positions} tokens, not {seq_len}, since that is all it takes", found.checkpoint.name
        )
    tokenizer = load_tokenizer(found.checkpoint.name, found.model.config, found.checkpoint.revision, trusted)
    windows = calibration_windows(text, tokenizer, samples, min(seq_len, positions), plan.notices)
    if int(windows.max()) >= config.vocab_size:
        raise ValueError(f"the tokenizer gives token {int(windows.max())}, but the model has only {config.vocab_size}")
    return windows


def _results(
    found: Survey, source: FloatSource, plan: Summary, windows: Tensor | None, device: torch.device
) -> Iterator[tuple[str, Result]]:
    waiting = {name: layer.target for name, layer in plan.layers.items()}

    def finite(name: str) -> Tensor:
        tensor = source.read(name).to(device)
        if not tensor.isfinite().all():
            raise source.files.error(source.places[name].stored, "holds NaN or infinity")
        return tensor

    def weight_of(name: str) -> Tensor:
        if f"{name}.bias" in source.places:
            finite(f"{name}.bias")
        weight = finite(f"{name}.weight")
        return weight.T if is_conv1d(found.model.get_submodule(name)) else weight

    if windows is not None:
        for name in waiting:  # so that a bad weight shows now, by its name, and not hours later
            weight_of(name)
        for name, result in calibrated_layers(found.model, source, dict(waiting), windows, device):
            del waiting[name]
            if result.output_error is None:
                plan.notices.add("no calibration token reached these, so they are rounded, with no static scale", name)
                plan.layers[name].target = plan.layers[name].target._replace(static=False)
            yield name, result
    yield from ((name, round_layer(weight_of(name), target)) for name, target in waiting.items())


def _tensors(
    found: Survey,
    source: FloatSource,
    plan: Summary,
    names: dict[str, str],
    writer: Writer,
    results: Iterator[tuple[str, Result]],
) -> Iterator[tuple[str, Tensor]]:
    for name, result in tqdm(results, desc="Quantizing", total=len(plan.layers), unit="layer"):
        layer = plan.layers[name]
        layer.weight_error, layer.output_error = result.weight_error, result.output_error
        yield from stored_tensors(writer, names[name], PackedLayer(result.packed, layer.target.scheme)).items()

    # A stack of experts that is quantized in part leaves the rest of its slices as single tensors.
    weights = {f"{name}.weight" for name in plan.layers}
    replaced = {source.places[weight].stored for weight in weights}
    split = {weight.rsplit(".", 3)[0] for weight in weights if source.places[weight].part is not None}
    for name, place in source.places.items():
        if place.part is not None and name.rsplit(".", 3)[0] in split:
            replaced.add(place.stored)
            if name not in weights:
                module, _, role = name.rpartition(".")
                yield f"{names[module]}.{role}", source.read(name)
    yield from ((stored, source.files.read(stored)) for stored in found.match.floats.values() if stored not in replaced)
