"""Finds a checkpoint's quantization config, in config.json or in a file beside it."""

import warnings

from qlinear.formats.files import Fetch
from qlinear.formats.packed import VERSION_KEY
from qlinear.formats.settings import Settings, read_json

QUANTIZATION_KEYS = ("quantization_config", "compression_config")
SIDE_CONFIGS = ("quantize_config.json", "quant_config.json", "quantization_config.json")
GPTQ_VERSION_KEYS = ("checkpoint_format", "format")


def take_quantization(config: Settings, fetch: Fetch) -> Settings | None:
    """Removes the quantization config, from wherever it stands, so that transformers does not act on it."""
    parents = [config, *(config.section(key) for key in config.values if key == "text_config")]
    found = [parent.section(key) for key in QUANTIZATION_KEYS for parent in parents]
    for parent in parents:
        for key in QUANTIZATION_KEYS:
            parent.values.pop(key, None)
    settings = next((settings for settings in found if settings.values), None)
    method = "" if settings is None else settings.get("quant_method", str, "").lower()
    if settings is not None and method not in ("gptq", "awq"):
        # Saved from memory by other means than save_pretrained, and so described by its tensors alone.
        return None if method == "qlinear" and VERSION_KEY not in settings else settings
    side = next((read_json(path) for path in map(fetch, SIDE_CONFIGS) if path), None)
    if settings is None or side is None or side.get("quant_method", str, method).lower() != method:
        return settings or side
    return _completed(settings, side)


def _completed(settings: Settings, side: Settings) -> Settings:
    """config.json wins. But tools drop keys from it that they do not know, and only a key tells GPTQ v1 from v2."""
    own, other = ({part.get(key, str).lower() for key in GPTQ_VERSION_KEYS if key in part} for part in (settings, side))
    if own and other and own != other:
        warnings.warn(
            f"qlinear: {side.place}it says {min(other)}, but config.json says {min(own)}, and is followed. Remove the "
            "one that is out of date",
            stacklevel=1,
        )
    absent = {key: value for key, value in side.values.items() if key not in settings}
    return Settings(
        settings.values | {key: value for key, value in absent.items() if not (own and key in GPTQ_VERSION_KEYS)},
        settings.place,
    )
