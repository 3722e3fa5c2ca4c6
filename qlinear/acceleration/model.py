"""Puts the fast paths in front of a model's own forward, which `generate` then calls as it always does."""

import contextlib
import inspect
import threading
import warnings
from collections.abc import Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import DynamicCache
from transformers.modeling_outputs import CausalLMOutputWithPast

from qlinear.acceleration.decoder import Decoder
from qlinear.acceleration.eligibility import call_obstacle, fingerprint, forward_obstacle, model_obstacle
from qlinear.acceleration.replay import Replay, is_worth_a_graph
from qlinear.notices import Notices

Model = TypeVar("Model", bound=nn.Module)

CACHE_KEYWORDS = ("cache", "past_key_values")  # transformers' newer and older one
OWN_KEYWORDS = ("input_ids", "inputs_embeds", "attention_mask", "position_ids", "logits_to_keep", *CACHE_KEYWORDS)


def accelerate(model: Model) -> Model:
    """Makes `model.generate` fast, in place, and returns the model.

    For Llama, Mistral, Qwen2 and Qwen3 on one GPU, quantized or not. It merges q/k/v and gate/up, fuses what lies
    between the layers, and replays each decode step as a CUDA graph. The first calls compile for some seconds.
    Any other model or call runs as before, with one warning that says why.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"accelerate takes a transformers model, not {type(model).__name__}")
    if not isinstance(vars(model).get("forward"), FastForward):
        forward = FastForward(model)
        if forward.refresh():
            model.forward, model._apply = forward, forward.convert  # type: ignore[method-assign]
            if forward.model.device.type == "cpu":
                forward.notify("accelerate gains nothing on a CPU; it takes effect once the model is on a GPU")
    return model


class FastForward:
    _paths: tuple[Decoder, Replay] | None
    _fingerprint: Hashable

    def __init__(self, model: Any) -> None:
        self.model, self.__wrapped__ = model, model.forward  # under this name, it also lends its signature
        self._cache_keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        self._notified: set[str] = set()
        self._lock = threading.Lock()
        self._forget()

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if not torch.compiler.is_compiling():
            with self._lock:
                if (output := self._try_fast(arguments, keywords)) is not None:
                    return output
        return self.__wrapped__(*arguments, **keywords)

    def refresh(self) -> bool:
        """Starts afresh if the model has changed. Returns whether the fast paths can serve it."""
        if self._fingerprint is None or fingerprint(self.model) != self._fingerprint:
            self._forget()
            if cause := model_obstacle(self.model) or forward_obstacle(self.model, self.__wrapped__):
                self.notify(f"accelerate leaves this model as it is, since {cause}")
            else:
                notices = Notices()
                with torch.inference_mode(False), torch.no_grad():
                    decoder = Decoder(self.model, notices)
                self._paths = decoder, Replay(decoder)
                for line in notices.lines():
                    self.notify(line)
            self._fingerprint = fingerprint(self.model)
        return self._paths is not None

    def notify(self, message: str) -> None:
        if message not in self._notified:
            self._notified.add(message)
            warnings.warn(f"qlinear: {message}", stacklevel=2)

    def convert(self, *arguments: Any, **keywords: Any) -> Any:
        """Stands in for Module._apply, so that moving the model off a GPU leaves nothing of it there."""
        self._forget()
        return type(self.model)._apply(self.model, *arguments, **keywords)

    def _forget(self) -> None:
        self._paths = self._fingerprint = None

    def _try_fast(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        tokens, embeddings = arguments[0] if arguments else keywords.get("input_ids"), keywords.get("inputs_embeds")
        inputs: Any = embeddings if tokens is None else tokens
        if (tokens is None) == (embeddings is None) or inputs.ndim != 2 + (tokens is None) or inputs.numel() == 0:
            return None  # for transformers to refuse
        cache = next((keywords[name] for name in CACHE_KEYWORDS if keywords.get(name) is not None), None)
        # Looking over the whole model takes as long as a step, so it is done only when a sequence starts.
        continues = self._paths is not None and cache is not None and self._paths[1].holds(cache)
        if not (continues or self.refresh()) or self._paths is None:
            return None

        cache = DynamicCache(config=self.model.config) if cache is None else cache
        mask, positions, keep = (
            keywords.get("attention_mask"),
            keywords.get("position_ids"),
            keywords.get("logits_to_keep", 0),
        )
        others = {name: value for name, value in keywords.items() if name not in OWN_KEYWORDS}
        if len(arguments) > 1 or not isinstance(keep, int):
            others["positional arguments" if len(arguments) > 1 else "logits_to_keep to a tensor"] = True
        if cause := call_obstacle(self.model, inputs, mask, cache, others):
            self.notify(f"accelerate leaves a call to the plain model, since {cause}")
            return None

        (decoder, replay), past = self._paths, cache.get_seq_length()
        with _on_device_of(inputs), torch.inference_mode(False), torch.no_grad():
            if positions is None:
                positions = torch.arange(past, past + inputs.shape[1], device=inputs.device)
            if tokens is not None and 1 in (keep, tokens.shape[1]) and is_worth_a_graph(*tokens.shape):
                logits = replay.step(tokens, positions, mask, cache)
            else:
                embeddings = decoder.body.embed_tokens(tokens) if embeddings is None else embeddings
                logits = decoder.prefill(embeddings, positions.expand(inputs.shape[:2]), mask, cache, keep)
        return CausalLMOutputWithPast(logits=logits, **{self._cache_keyword: cache})

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_paths": None, "_fingerprint": None, "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())


def _on_device_of(tensor: Tensor) -> contextlib.AbstractContextManager[Any]:
    return torch.cuda.device(tensor.device) if tensor.is_cuda else contextlib.nullcontext()
