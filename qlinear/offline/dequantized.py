"""A quantized checkpoint as a float one whose weights are worked out as they are read."""

import copy
import functools
from dataclasses import replace

import torch
from torch import Tensor

from qlinear.checkpoints.files import TensorFiles
from qlinear.checkpoints.read import stored_dtype
from qlinear.checkpoints.source import LayerSource
from qlinear.formats.settings import Settings
from qlinear.formats.tensors import DTYPE_NAMES, DTYPES, Entry
from qlinear.hf.config import model_config
from qlinear.hf.float_view import FloatView
from qlinear.hf.survey import Survey, survey_of


def dequantized(source: Survey, device: torch.device, trusted: bool) -> Survey:
    """The weights get the model's type."""
    checkpoint, _, match = source
    config, values = model_config(checkpoint, trusted)[0], copy.deepcopy(checkpoint.config.values)
    if match.untied:
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
        for part in filter(None, (values, values.get("text_config"))):
            part["tie_word_embeddings"] = False
    dtype, settings = config.dtype or stored_dtype(match.files), Settings(values, checkpoint.config.place)

    def as_floats(is_original: bool) -> Survey:
        files = _Files(_Outlines(source, dtype, device, is_original), _Weights(source, dtype, device, is_original))
        return survey_of(replace(checkpoint, config=settings, reader=None, files=files), config, trusted)

    # Names alone do not give the original files of an architecture that transformers reshapes as it loads.
    if (floats := as_floats(is_original=True)).match.problems:
        floats = as_floats(is_original=False)
    floats.match.raise_first_problem()
    return floats


class _Weights(FloatView):
    def __init__(self, source: Survey, dtype: torch.dtype, device: torch.device, is_original: bool) -> None:
        self._dtype, self._device = dtype, device
        super().__init__(source, is_original)

    def weight(self, source: LayerSource) -> Tensor:
        return source.floats(self._device).to(self._dtype).cpu()


class _Outlines(_Weights):
    def read(self, stored: str) -> Tensor:
        entry = self.match.files.entries[stored]
        return torch.empty(entry.shape, dtype=DTYPES[entry.dtype], device="meta")

    def weight(self, source: LayerSource) -> Tensor:
        return torch.empty(source.stored.n, source.stored.k, dtype=self._dtype, device="meta")


class _Files(TensorFiles):
    def __init__(self, outlines: _Outlines, weights: _Weights) -> None:
        super().__init__([], weights.match.files.listing)
        empties = ((name, make()) for name, make in outlines.makers().items())
        self.entries = {name: Entry(DTYPE_NAMES[one.dtype], tuple(one.shape)) for name, one in empties}
        makers = weights.makers()
        # A block's experts alternate between its two stacks.
        self._read = functools.lru_cache(2)(lambda name: makers[name]().contiguous())

    def read(self, name: str) -> Tensor:
        return self._read(name)
