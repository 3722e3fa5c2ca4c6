"""What `quantize` and `pack` have in common: a new folder, with all of a checkpoint that they do not change."""

import copy
import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from qlinear.checkpoints.folders import CONFIG, check_target, staged, weight_files
from qlinear.checkpoints.registry import stored_tensors
from qlinear.checkpoints.write import write_shards
from qlinear.formats.base import CPU, Writer
from qlinear.formats.kv_cache import KvCache
from qlinear.hf.companions import MODEL_CARD, copy_companions, drop_local_paths, has_tokenizer, needed_files
from qlinear.hf.describe import quantization_settings
from qlinear.hf.gpt_oss import in_stacks
from qlinear.hf.match import has_stand_in
from qlinear.hf.portability import as_single_experts, restacked
from qlinear.hf.survey import Survey
from qlinear.hf.unused import unused_parts
from qlinear.notices import Notices
from qlinear.number_types import Number


class Written(NamedTuple):
    size: int  # of the tensors, in bytes
    left: list[str]  # the source's files and folders that were not copied


def rewrite(
    source: Survey,
    target: Path,
    overwrite: bool,
    writer: Writer | None,
    layers: Mapping[str, Number],
    in_files: Mapping[str, str],
    tensors: Iterable[tuple[str, Tensor]],
    replaced: Collection[str],
    notices: Notices,
    kv_cache: KvCache | None = None,
) -> Written:
    """`tensors` yields the `layers`, of those types, and whatever else stands in for the floats in `replaced`.

    Without `layers`, the result is a float checkpoint. `kv_cache` replaces the source's, and may fill up meanwhile.
    """
    checkpoint, model, match = source
    for stored in match.floats.values():  # now, and not after hours of work
        match.read_finite(stored)
    kv_cache = kv_cache or KvCache.read(checkpoint.quantization, match.files, match.kv_scales)
    spare, others = unused_parts(match, checkpoint.reader)
    unused = {name: match.files.entries[name].shape for name in others}

    def everything() -> Iterator[tuple[str, Tensor]]:
        yield from tensors
        yield from _floats(source, replaced, writer is not None and writer.name == "compressed-tensors")
        for layer in spare:  # they must change their format with the rest
            yield from stored_tensors(writer, layer.stored.prefix, layer.load(CPU, notices)).items()
        yield from ((name, match.files.read(name)) for name in unused)
        yield from kv_cache.scales.items()

    def outdated(folder: Path) -> list[Path]:
        check_target(target, overwrite)
        # An older tokenizer's templates would mix with the new one's. Its lists of words are passed over.
        older = needed_files(target.resolve()) if has_tokenizer(folder) else []
        return [*weight_files(target.resolve()), *(path for path in older if path.suffix != ".txt")]

    with staged(target, outdated) as folder:
        left = copy_companions(checkpoint, folder)  # first, so that a failure here costs no work
        _keep_model_card(target, folder, left)
        sizes = write_shards(folder, in_stacks(writer, model, layers, everything()))
        config = copy.deepcopy(checkpoint.config.values)
        added: dict[str, Any] = {"tie_word_embeddings": False} if match.untied else {}
        if layers:
            settings = quantization_settings(model, writer, layers, sizes, kv_cache, in_files, unused)
            added = {"quantization_config": settings} | added
        # The text class of a multimodal model reads only its own part.
        for part in filter(None, (config, config.get("text_config"))):
            part |= added
        (folder / CONFIG).write_text(json.dumps(config, indent=2) + "\n")
        drop_local_paths(folder / CONFIG)
    notices |= writer.notices if writer else {}
    return Written(sum(sizes.values()), left)


def _keep_model_card(target: Path, folder: Path, left: list[str]) -> None:
    """The user may have rewritten it for the quantized model."""
    ours, theirs = folder / MODEL_CARD, target / MODEL_CARD
    if ours.exists() and theirs.is_file() and ours.read_bytes() != theirs.read_bytes():
        ours.unlink()
        left.append(MODEL_CARD)


def _floats(source: Survey, replaced: Collection[str], for_plain: bool) -> Iterator[tuple[str, Tensor]]:
    """As they are stored, but with experts in the form that plain transformers reads beside quantized layers."""
    _, model, match = source
    waiting = {stored: None for stored in match.floats.values() if stored not in replaced}
    for (name, _), slices in match.slices.items() if for_plain else ():
        stack = name.rpartition(".")[0]
        whole = [other for (one, _), others in match.slices.items() if one.startswith(f"{stack}.") for other in others]
        if not any(stored in replaced for stored in whole):
            yield name, restacked(model.get_submodule(stack), {stored: match.files.read(stored) for stored in slices})
            for stored in slices:
                del waiting[stored]
    for name, module in model.named_modules() if for_plain else ():
        for role, _ in module.named_parameters() if has_stand_in(module) else ():
            del waiting[stored := match.found[f"{name}.{role}"]]
            yield from as_single_experts(stored, match.files.read(stored))
    yield from ((stored, match.files.read(stored)) for stored in waiting)
