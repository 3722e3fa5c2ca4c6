"""Which reader a config calls for, and which writers a format's name stands for."""

import functools
from collections.abc import Callable
from typing import TypeVar

from torch import Tensor

from qlinear.checkpoints.packed import VERSION_KEY, PackedReader
from qlinear.formats.base import Reader, UnfitError, Writer
from qlinear.formats.compressed_tensors import CompressedTensorsReader
from qlinear.formats.compressed_tensors_writer import CompressedTensorsWriter
from qlinear.formats.fp8 import Fp8Reader
from qlinear.formats.gpt_oss import GptOssReader, GptOssWriter
from qlinear.formats.gptq import GptqWriter
from qlinear.formats.grouped_readers import AutoRoundReader, AwqReader, GptqReader
from qlinear.formats.keys import refuse_unaccounted
from qlinear.formats.modelopt import ModelOptReader, ModelOptWriter
from qlinear.formats.settings import Settings
from qlinear.kernels.packed import PackedLayer

T = TypeVar("T")

READERS: dict[str, Callable[[Settings], Reader]] = {
    "gptq": GptqReader,
    "awq": AwqReader,
    "auto-round": AutoRoundReader,
    "compressed-tensors": CompressedTensorsReader,
    "fp8": Fp8Reader,
    "mxfp4": GptOssReader,
    "modelopt": ModelOptReader,
}
ALIASES = {"intel/auto-round": "auto-round", "auto_round": "auto-round", "compressed_tensors": "compressed-tensors"}
ALIASES |= dict.fromkeys(("modelopt_fp4", "modelopt_fp8", "modelopt_mixed"), "modelopt") | {"gpt_oss_mxfp4": "mxfp4"}
WRITERS: dict[str, Callable[[], Writer | None]] = {
    "compressed-tensors": CompressedTensorsWriter,
    "gptq": functools.partial(GptqWriter, v1=True),
    "mxfp4": GptOssWriter,
    "modelopt": ModelOptWriter,
    "packed": lambda: None,
}


def method_of(settings: Settings) -> str:
    """Empty if nothing tells. Old side files name no method."""
    telling_keys = {"w_bit": "awq", "desc_act": "gptq", "quant_algo": "modelopt"}
    implied = next((method for key, method in telling_keys.items() if key in settings), "")
    method = settings.get("quant_method", str, implied).lower()
    return ALIASES.get(method, method)


def reader_for(settings: Settings) -> Reader:
    """Every key is applied, known to be harmless, or refused."""
    reader = PackedReader(settings) if VERSION_KEY in settings else READERS[_known_method(settings)](settings)
    refuse_unaccounted(settings)
    return reader


def _known_method(settings: Settings) -> str:
    if settings.get("load_in_4bit", bool, False) or settings.get("load_in_8bit", bool, False):
        raise settings.error("quant_method", f"is bitsandbytes; qlinear reads {', '.join(READERS)}")
    method = method_of(settings)
    method = method if method in READERS else settings.choice("quant_method", READERS)
    settings.choice("method", [method], method, "quant_method contradicts it; ")  # GPTQModel writes both
    return method


def write_in(save_format: str, write: Callable[[Writer | None], T]) -> T:
    """Calls `write` with a fresh writer of that format; None stands for the packed one. Raises UnfitError."""
    if save_format not in WRITERS:
        raise ValueError(f"unknown format {save_format!r}; qlinear writes {', '.join(WRITERS)}")
    try:
        return write(WRITERS[save_format]())
    except UnfitError:
        if save_format != "gptq":
            raise
        return write(GptqWriter(v1=False))


def stored_tensors(writer: Writer | None, name: str, layer: PackedLayer) -> dict[str, Tensor]:
    if writer is not None:
        return writer.write(name, layer.to_plain())
    return {f"{name}.{suffix}": tensor.contiguous().cpu() for suffix, tensor in layer.packed.tensors().items()}
