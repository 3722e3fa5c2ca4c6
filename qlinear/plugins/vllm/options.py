"""What the engine's options mean for us."""

import functools
import json
from typing import Any

from vllm import envs

from qlinear.activations import activations_of
from qlinear.checkpoints.registry import reader_for
from qlinear.checkpoints.source import applies_to
from qlinear.formats.base import Reader
from qlinear.formats.settings import Settings
from qlinear.plain import scheme_for
from qlinear.plugins.vllm import NAME
from qlinear.scheme import Scheme, load_scheme

LOAD_FORMATS = ("auto", "hf", "safetensors", "dummy")


def check(engine: Any) -> None:
    if (load_format := engine.load_config.load_format) not in LOAD_FORMATS:
        raise ValueError(f"qlinear reads the checkpoint itself, so leave out --load-format {load_format}")
    if engine.offload_config.uva.cpu_offload_gb or engine.offload_config.prefetch.offload_group_size:
        raise ValueError("vLLM cannot offload qlinear's layers, so leave out --cpu-offload-gb and --offload-group-size")


def quantizes_cache(engine: Any) -> bool:
    return str(engine.cache_config.cache_dtype).startswith("fp8")


def wanted_scheme(engine: Any) -> Scheme | None:
    """As in from_pretrained, it only chooses the activations."""
    name, _ = _own_options(engine)
    return load_scheme(name) if name else None


def is_batch_invariant(engine: Any) -> bool:
    _, asked = _own_options(engine)
    return asked or bool(envs.VLLM_BATCH_INVARIANT)


def _own_options(engine: Any) -> tuple[str, bool]:
    options = Settings(engine.additional_config, "--additional-config: ").section(NAME)
    found = options.get("scheme", str, ""), options.get("batch_invariant", bool, False)
    for _, keys in options.unread():
        raise options.error(keys[0], "is unknown; qlinear takes only scheme and batch_invariant")
    return found


def described_scheme(settings: dict[str, Any], layer: str, engine: Any) -> Scheme | None:
    """For random weights. None leaves the layer float."""
    if not settings:
        raise ValueError(f"{engine.model_config.model} has no quantization_config, which qlinear's random weights need")
    stored, wanted = _reader(json.dumps(settings)).described_scheme(layer), wanted_scheme(engine)
    if not (stored and wanted and applies_to(wanted, stored.weights)):
        return stored
    return scheme_for(stored.weights, activations_of(wanted), stored.group_size, stored.block_rows, stored.symmetric)


@functools.cache
def _reader(settings: str) -> Reader:
    return reader_for(Settings(json.loads(settings), "config.json: quantization_config."))
