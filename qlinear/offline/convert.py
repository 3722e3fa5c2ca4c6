"""Rewrites a quantized checkpoint in another format, a layer at a time. Float tensors are copied as they are."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor
from transformers.utils.logging import tqdm

from qlinear.checkpoints.folders import check_target
from qlinear.checkpoints.read import refuse_adapter
from qlinear.checkpoints.registry import stored_tensors, write_in
from qlinear.formats.base import Writer
from qlinear.formats.kv_cache import KvCache
from qlinear.hf.survey import Survey
from qlinear.notices import Notices
from qlinear.offline.dequantized import dequantized
from qlinear.offline.rewrite import Written, rewrite
from qlinear.scheme import Scheme

FLOAT = "float"


def convert(
    source: Survey,
    target: Path,
    save_format: str,
    scheme: Scheme | None,
    device: torch.device,
    overwrite: bool,
    trusted: bool,
) -> Written:
    checkpoint, _, match = source
    check_target(target, overwrite, Path(checkpoint.name))
    refuse_adapter(checkpoint)
    match.raise_first_problem()
    if not match.layers:
        raise ValueError(f"{checkpoint.name} has no quantized layer; run `qlinear quantize` on it first")
    if save_format == FLOAT:
        if scheme is not None:
            raise ValueError("a float checkpoint has no scheme, so leave that out")
        return _to_floats(dequantized(source, device, trusted), target, overwrite)
    if scheme is not None:
        match.require_weights_of(scheme)

    def tensors(writer: Writer | None, notices: Notices) -> Iterator[tuple[str, Tensor]]:
        for layer in tqdm(match.layers.values(), desc="Converting layers", disable=None):
            yield from stored_tensors(writer, layer.stored.prefix, layer.load(device, notices, scheme)).items()
            if (bias := layer.load_bias(torch.device("cpu"))) is not None:
                yield f"{layer.stored.prefix}.bias", bias
        for name, layer in match.expanded.items():
            yield f"{layer.stored.prefix}.weight", match.expand(source.model, name)

    def write(writer: Writer | None) -> Written:
        stream = tensors(writer, notices := Notices(match.notices))
        kinds = {name: layer.recipe.kind for name, layer in match.layers.items()}
        written = rewrite(source, target, overwrite, writer, kinds, match.found, stream, (), notices)
        notices.warn()
        return written

    return write_in(save_format, write)


def _to_floats(source: Survey, target: Path, overwrite: bool) -> Written:
    notices = Notices()
    for stored in source.match.kv_scales:
        notices.add("a float checkpoint has no place for the scales of a KV cache, so they are left out", stored)
    written = rewrite(source, target, overwrite, None, {}, {}, (), (), notices, KvCache({}, None, {}))
    notices.warn()
    return written
