"""Finds a checkpoint's quantization config, in config.json and in the files beside it."""

from qlinear.checkpoints.files import Fetch
from qlinear.checkpoints.packed import VERSION_KEY
from qlinear.checkpoints.registry import method_of, reader_for
from qlinear.formats.gptq import is_own_gptq_config
from qlinear.formats.keys import KV_CACHE, accept_all_but_run_time_steps, refuse_unaccounted
from qlinear.formats.layouts import stated_layouts
from qlinear.formats.modelopt import flattened
from qlinear.formats.settings import CheckpointError, Settings, read_json

QUANTIZATION_KEYS = ("quantization_config", "compression_config")
SIDE_CONFIGS = ("quantize_config.json", "quant_config.json", "quantization_config.json", "hf_quant_config.json")
SHAPE_KEYS = ("bits", "group_size", "w_bit", "q_group_size")  # a wrong one does not fit the tensors


def take_quantization(config: Settings, fetch: Fetch) -> Settings | None:
    """Removes the quantization config, from wherever it stands, so that transformers does not act on it."""
    parents = [config, *(config.section(key) for key in config.values if key == "text_config")]
    found = [part for key in QUANTIZATION_KEYS for parent in parents if (part := parent.section(key)).values]
    for parent in parents:
        for key in QUANTIZATION_KEYS:
            parent.values.pop(key, None)
    if found and method_of(found[0]) == "qlinear" and VERSION_KEY not in found[0]:
        return None  # saved from memory by other means than save_pretrained, and so described by its tensors alone
    found += [side for path in map(fetch, SIDE_CONFIGS) if path and (side := read_json(path)).values]
    if not found:
        return None

    found = [*map(flattened, found)]
    settings, copies = found[0], []
    for other in found[1:]:
        if _is_left_over(other, found[0]):
            _refuse_run_time_steps(other)
        else:
            _require_same_layout(settings, other)
            # The first wins. But tools drop keys from config.json that they do not know.
            settings = settings.updated(other, other.values.keys() - {*settings.keys, *KV_CACHE.split()})
            copies.append(other)
    for other in copies:  # where it is overruled, it must not ask for what would be refused
        if (overruled := settings.updated(other, other.keys.difference(SHAPE_KEYS))).values != settings.values:
            reader_for(overruled)
    return settings


def _is_left_over(other: Settings, settings: Settings) -> bool:
    """Whether `other` describes an earlier checkpoint, which the present one was saved over."""
    method = method_of(settings)
    if VERSION_KEY in settings or is_own_gptq_config(settings.values):
        return True
    if "quant_method" in other or "w_bit" in other:
        return method_of(other) != method
    return method in ("compressed-tensors", "fp8") and any(key in other for key in ("bits", "checkpoint_format"))


def _refuse_run_time_steps(left_over: Settings) -> None:
    """Weights that need such a step still do after they are saved in another format."""
    accept_all_but_run_time_steps(left_over)
    try:
        refuse_unaccounted(left_over)
    except CheckpointError as error:
        raise CheckpointError(f"{error}. If this config is left over from an unrelated model, remove it") from None


def _require_same_layout(settings: Settings, other: Settings) -> None:
    if method_of(settings) not in ("gptq", "awq", "auto-round"):
        return
    for own_key, own in stated_layouts(settings).items():
        for key, layout in stated_layouts(other).items():
            if layout != own:
                raise other.refusal(
                    key,
                    f"that contradicts {settings.place_of(own_key)}{own_key}, which says {settings.values[own_key]}, "
                    "and the wrong layout gives wrong weights. Correct or remove the one that is out of date",
                )
