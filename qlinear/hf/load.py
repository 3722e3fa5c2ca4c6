"""`qlinear.from_pretrained`."""

import copy
import functools
import os
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import transformers
from torch import Tensor
from transformers.utils import is_peft_available

from qlinear.checkpoints.read import (
    HUB_KEYWORDS,
    Checkpoint,
    adapted_base,
    expanded,
    file_keywords,
    has_adapter,
    open_checkpoint,
    stored_dtype,
)
from qlinear.formats.kv_cache import KvCache
from qlinear.formats.settings import CheckpointError
from qlinear.hf.adapters import STORED_ADAPTER, load_whole_adapter
from qlinear.hf.config import checked_class, empty_model, generation_config, model_config, remove_quantization_config
from qlinear.hf.match import RECOMPUTED, Match
from qlinear.hf.quantizer import QuantizationConfig, Request
from qlinear.hf.survey import survey_of
from qlinear.layers.invariance import set_batch_invariant
from qlinear.layers.linear import has_quantized_layers
from qlinear.models.rules import Patterns
from qlinear.scheme import OPTIONS, presets


def from_pretrained(
    name: str | os.PathLike[str],
    scheme: str | os.PathLike[str] | None = None,
    *,
    skip: Patterns = (),
    include: Patterns = (),
    model_class: type | str | None = None,
    batch_invariant: bool = False,
    **keywords: Any,
) -> Any:
    """Loads a transformers model with its quantized weights packed, one layer at a time.

    Args:
        name: a folder or a hub name. GPTQ, AWQ, auto-round, compressed-tensors, FP8, packed or float; or a PEFT
            adapter, which is loaded onto the model that it names.
        scheme: a preset or a config file. A float checkpoint is quantized to it. A quantized one keeps its weights
            and takes only a preset's activations, so "w4a8-fp8" runs a W4A16 checkpoint as W4A8.
        skip: modules of a float checkpoint to leave float, as in `quantize_model`.
        include: those to quantize beside the blocks, such as "lm_head".
        model_class: such as AutoModelForCausalLM, or its name. Default: the class that the config names.
        batch_invariant: whether a row's bits from the quantized layers must not depend on the other rows.
        keywords: the scheme's options, such as `group_size`; the rest, such as `device_map` or
            `distributed_config`, go to transformers.

    Raises ValueError, naming the file and the tensor, for a checkpoint that is damaged or not supported.
    """
    wanted, model_class = _wanted(scheme, skip, include, keywords), checked_class(model_class)
    if keywords.get("state_dict") is not None:
        raise TypeError("the weights come from the checkpoint, so state_dict is not taken; use quantize_model instead")
    trusted, wants_info = (bool(keywords.pop(key, False)) for key in ("trust_remote_code", "output_loading_info"))
    hub = {key: keywords.pop(key) for key in HUB_KEYWORDS if key in keywords}
    if base := adapted_base(name, hub):
        return _with_adapter(
            name,
            hub,
            *base,
            wants_info,
            quantization_config=wanted,
            model_class=model_class,
            batch_invariant=batch_invariant,
            trust_remote_code=trusted,
            **keywords,
        )
    checkpoint = open_checkpoint(name, keywords.get("variant"), **hub)
    if (adapted := has_adapter(checkpoint)) and not is_peft_available():
        raise ImportError(
            f"{checkpoint.name} also holds an adapter, which is part of the model. Install peft to load it"
        )
    dtype = keywords.pop("dtype", None) or keywords.pop("torch_dtype", None) or "auto"
    config, keywords = _config_and_rest(checkpoint, trusted, keywords)

    if checkpoint.files is None and checkpoint.reader is None and keywords.get("use_safetensors") is False:
        model, match = empty_model(checkpoint, copy.deepcopy(config), trusted, model_class), None
    else:
        _, model, match = survey_of(checkpoint, config, trusted, model_class, keywords.get("key_mapping"))
        match.raise_first_problem()
        if match.layers and wanted is not None:
            _check_reuse(checkpoint, match, wanted)
        _note_unused(model, match)
        keywords |= {"state_dict": _float_tensors(model, match)}
        dtype = (config.dtype or stored_dtype(match.files)) if dtype == "auto" else dtype
    if keywords.get("generation_config") is None and model.can_generate():
        keywords["generation_config"] = generation_config(checkpoint, config)

    config = config if type(config) is type(model.config) else config.get_text_config()
    keywords |= file_keywords(hub) | {"quantization_config": Request(match, wanted), "output_loading_info": True}
    source = checkpoint.name if match is None else None
    model, info = type(model).from_pretrained(source, config=config, dtype=dtype, trust_remote_code=trusted, **keywords)
    model.name_or_path = model.config.name_or_path = checkpoint.name
    if match is None:
        _check_pickle(checkpoint, info)
    else:
        model.hf_quantizer.kv_cache = KvCache.read(checkpoint.quantization, match.files, match.kv_scales)
        if adapted:
            load = type(model).load_adapter
            load_whole_adapter(load, model, checkpoint.name, STORED_ADAPTER, adapter_kwargs=file_keywords(hub))
    if trusted and model.can_generate() and checkpoint.fetch("custom_generate/generate.py"):
        own = model.load_custom_generate(checkpoint.name, trust_remote_code=True, **hub)
        model.generate = functools.partial(own, model=model)
    if has_quantized_layers(model):
        set_batch_invariant(model, batch_invariant)
    else:
        for part in model.modules():
            if hasattr(part, "hf_quantizer"):
                part.hf_quantizer.remove_quantization_config(part)
        remedy = "" if wanted else "; pass scheme= to quantize it"
        warnings.warn(f"qlinear: {checkpoint.name} was loaded with no quantized layer{remedy}", stacklevel=2)
    return (model, info) if wants_info else model


def _with_adapter(
    name: str | os.PathLike[str],
    hub: dict[str, Any],
    base: str,
    base_hub: dict[str, Any],
    wants_info: bool,
    **keywords: Any,
) -> Any:
    if not is_peft_available():
        raise ImportError(f"{name} holds an adapter. Install peft to load it")
    try:
        if adapted_base(base, base_hub):
            raise CheckpointError(f"{name} is an adapter for {base}, which is an adapter too")
        model, info = from_pretrained(base, output_loading_info=True, **base_hub, **keywords)
    except OSError as error:
        raise type(error)(
            f"{name} is an adapter for {base}, but {error}. If that has moved, load it, and call its load_adapter"
        ) from error
    load_whole_adapter(type(model).load_adapter, model, expanded(name), adapter_kwargs=file_keywords(hub))
    return (model, info) if wants_info else model


def _note_unused(model: Any, match: Match) -> None:
    for stored in match.kv_scales:
        match.notices.add("the KV cache stays unquantized here, so its scales are only kept for saving", stored)
    for stored in match.unused:
        match.notices.add(
            f"{type(model).__name__} does not use some tensors, so they are neither loaded nor saved again. "
            "`qlinear quantize` and `qlinear pack` keep them",
            stored,
        )


class _Unread:
    """A tensor that transformers reads, by indexing it, when it gets to it."""

    def __init__(self, read: Callable[[], Tensor], shape: Iterable[int]) -> None:
        self._read, self._shape = read, list(shape)

    def get_shape(self) -> list[int]:
        return self._shape

    def __getitem__(self, index: Any) -> Tensor:
        return self._read()[index]


def _float_tensors(model: Any, match: Match) -> dict[str, _Unread]:
    tensors = {
        name: _Unread(functools.partial(match.files.read, stored), match.files.entries[stored].shape)
        for name, stored in match.floats.items()
    }
    for name in match.expanded:
        shape = model.get_submodule(name).weight.shape
        tensors[f"{name}.weight"] = _Unread(functools.partial(match.expand, model, name), shape)
    return tensors


def _wanted(scheme: Any, skip: Patterns, include: Patterns, keywords: dict[str, Any]) -> QuantizationConfig | None:
    """Takes what concerns quantizing out of `keywords`."""
    options = {key: value for key in OPTIONS if (value := keywords.pop(key, None)) is not None}
    options |= {key: value for key, value in (("skip", skip), ("include", include)) if value}
    given = keywords.pop("quantization_config", None)
    if given is not None:
        if not isinstance(given, QuantizationConfig) or scheme or options:
            raise TypeError("pass either scheme= and its options, or a qlinear.QuantizationConfig")
        return given
    if scheme is None and options:
        raise TypeError(f"{next(iter(options))} is for quantizing a float checkpoint, and needs scheme=")
    return None if scheme is None else QuantizationConfig(scheme, **options)


def _config_and_rest(checkpoint: Checkpoint, trusted: bool, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    if (given := keywords.pop("config", None)) is None:
        return model_config(checkpoint, trusted, **keywords)
    if not isinstance(given, transformers.PreTrainedConfig):
        raise TypeError(f"config must be a transformers config object, not {type(given).__name__}")
    config = copy.deepcopy(given)
    remove_quantization_config(config)
    return config, keywords


def _check_pickle(checkpoint: Checkpoint, info: dict[str, Any]) -> None:
    """A pickle has no header to check beforehand, so this goes by what transformers found."""
    if missing := info["missing_keys"]:
        raise CheckpointError(f"{checkpoint.name}: {min(missing)} is missing")
    if extra := [name for name in info["unexpected_keys"] if not RECOMPUTED.fullmatch(name)]:
        raise CheckpointError(f"{checkpoint.name}: {min(extra)} is extra; pickled weights must be a float model's")


def _check_reuse(checkpoint: Checkpoint, match: Match, wanted: QuantizationConfig) -> None:
    options = ("skip", "include", "group_size", "block_rows", "symmetric")
    given = [option for option in options if getattr(wanted, option, None) not in (None, [])]
    if given or wanted.scheme not in presets():
        raise ValueError(
            f"{checkpoint.name} is quantized already, and loading never quantizes again, so "
            f"{next(iter(given), 'a config file')} does not apply. Start from the float model, or run qlinear quantize"
        )
    match.require_weights_of(wanted.rules().default.scheme)
