"""Loads a vLLM model from a checkpoint that our readers open."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from transformers.models.auto.configuration_auto import CONFIG_MAPPING, CONFIG_MAPPING_NAMES
from vllm.config import get_current_vllm_config
from vllm.model_executor.model_loader import DefaultModelLoader

from qlinear import private_names
from qlinear.checkpoints.read import open_checkpoint, refuse_adapter
from qlinear.hf.config import model_config
from qlinear.hf.survey import Survey, survey_of
from qlinear.plugins.vllm import NAME, log, options
from qlinear.plugins.vllm.experts import QlinearMoEMethod
from qlinear.plugins.vllm.float_view import StandInView
from qlinear.plugins.vllm.linear import QlinearLinearMethod
from qlinear.plugins.vllm.stand_ins import Ledger


@functools.cache
def install() -> None:
    """The one step outside the quantization interface, which has no say in the choice of a loader."""
    stock = DefaultModelLoader.load_weights

    def load_weights(loader: Any, model: Any, model_config: Any) -> None:
        (_load if model_config.quantization == NAME else stock)(loader, model, model_config)

    DefaultModelLoader.load_weights = load_weights


def _load(loader: Any, model: Any, served: Any) -> None:
    engine, survey = get_current_vllm_config(), _surveyed(served, loader.load_config.download_dir)
    if scheme := options.wanted_scheme(engine):
        survey.match.require_weights_of(scheme)
    served.hf_config.quantization_config = {"quant_method": NAME}  # or gpt-oss would expect its own format's tensors
    ledger = Ledger(served.dtype, scheme, survey.match.notices)
    loaded = model.load_weights(StandInView(survey, ledger).tensors(options.quantizes_cache(engine)))
    loader.track_weights_loading(model, loaded)
    # Now, since vLLM looks into every parameter's memory before it would call this.
    for layer in [*model.modules()]:
        if isinstance(getattr(layer, "quant_method", None), QlinearLinearMethod | QlinearMoEMethod):
            layer.quant_method.process_weights_after_loading(layer)
    log.warn(ledger.notices)


def _surveyed(served: Any, cache_dir: str | None) -> Survey:
    """With all of from_pretrained's checks."""
    name, trusted = served.model, served.trust_remote_code
    hub = {"revision": served.revision, "code_revision": served.code_revision, "token": served.hf_token}
    refuse_adapter(checkpoint := open_checkpoint(name, cache_dir=cache_dir, **hub))
    with _without_vllm_configs():
        survey = survey_of(checkpoint, model_config(checkpoint, trusted)[0], trusted)
    survey.match.raise_first_problem()
    if not survey.match.layers:
        raise ValueError(f"{name} has no quantized layer. Run `qlinear quantize` on it, and serve the result")
    if survey.match.untied and getattr(served.hf_text_config, "tie_word_embeddings", False):
        raise ValueError(
            f"{name} has a quantized head of its own, but its config ties the head to the embedding, and vLLM would "
            """follow that. Pass --hf-overrides '{"tie_word_embeddings": false}'"""
        )
    return survey


@contextmanager
def _without_vllm_configs() -> Iterator[None]:
    """vLLM registers other config classes for some architectures, from which transformers cannot build a model."""
    registered = private_names.registered_configs(CONFIG_MAPPING)
    hidden = {kind: registered.pop(kind) for kind in registered.keys() & CONFIG_MAPPING_NAMES.keys()}
    try:
        yield
    finally:
        registered.update(hidden)
