"""Puts the fast paths in front of a model's own forward, which `generate` then calls as it always does."""

import contextlib
import inspect
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import Cache, DynamicCache
from transformers.modeling_outputs import CausalLMOutputWithPast

from qlinear import private_names
from qlinear.acceleration import eligibility
from qlinear.acceleration.decoder import Decoder
from qlinear.acceleration.patches import Patches
from qlinear.acceleration.replay import Replay, is_worth_a_graph
from qlinear.notices import Notices

Model = TypeVar("Model", bound=nn.Module)

CACHE_KEYWORDS = ("cache", "past_key_values")  # transformers' newer and older one
OWN_KEYWORDS = ("input_ids", "inputs_embeds", "attention_mask", "position_ids", "logits_to_keep", *CACHE_KEYWORDS)
LEFT_ALONE = "accelerate leaves this model as it is, since "


def accelerate(model: Model) -> Model:
    """Makes `model.generate` fast, in place, and returns the model.

    For Llama, Mistral, Qwen2 and Qwen3 on one GPU, quantized or not. It merges q/k/v and gate/up, fuses what lies
    between the layers, and replays each decode step as a CUDA graph. The first calls compile for some seconds.
    Any other model or call runs as before, with one warning that says why.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"accelerate takes a transformers model, not {type(model).__name__}")
    if isinstance(vars(model).get("forward"), FastForward):
        return model
    forward = FastForward(model)
    if cause := eligibility.architecture_obstacle(model) or eligibility.forward_obstacle(model):
        forward.notify(LEFT_ALONE + cause)
    elif forward.refresh():
        vars(model).update(forward=forward, _apply=forward.convert)
        private_names.before_generating(model, forward.start_generating)
        if forward.model.device.type == "cpu":
            forward.notify("accelerate gains nothing on a CPU; it takes effect once the model is on a GPU")
    return model


class FastForward:
    """The model holds this, so this holds the model weakly: a cycle would leave the weights to the collector."""

    _paths: tuple[Decoder, Replay] | None
    _patches: Patches | None
    _fingerprint: Hashable
    _last_cache: Callable[[], Any] | None

    def __init__(self, model: Any) -> None:
        self._model = weakref.ref(model)
        self._cache_keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        self._notified: set[str] = set()
        self._lock = threading.Lock()
        self._forget()

    @property
    def model(self) -> Any:
        if (model := self._model()) is None:
            raise ReferenceError(
                "the accelerated model has been deleted. Keep the model itself, not only its forward or a shallow copy"
            )
        return model

    @property
    def __wrapped__(self) -> Any:
        """The plain forward. Under this name, it also lends its signature."""
        return MethodType(type(self.model).forward, self.model)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        model = self.model
        if not torch.compiler.is_compiling():
            with self._lock:
                if (output := self._try_fast(model, arguments, keywords)) is not None:
                    return output
        return type(model).forward(model, *arguments, **keywords)

    def refresh(self, is_step: bool = False) -> bool:
        """Starts afresh if the model has changed. Returns whether the fast paths can serve it.

        Looking over every module takes as long as a decode step, so a step does that only if a hook was added anywhere.
        """
        model, hooks = self.model, RemovableHandle.next_id
        if (
            self._patches is None
            or self._patches.have_changed()
            or (not (is_step and hooks == self._hooks) and eligibility.fingerprint(model) != self._fingerprint)
        ):
            self._forget()
            patches = Patches(model)
            if cause := eligibility.modules_obstacle(model) or patches.obstacle:
                self.notify(LEFT_ALONE + cause)
            else:
                notices = Notices()
                with torch.inference_mode(False), torch.no_grad():
                    decoder = Decoder(model, notices)
                self._paths = decoder, Replay(decoder)
                for line in notices.lines():
                    self.notify(line)
            self._patches, self._fingerprint = patches, eligibility.fingerprint(model)
        self._hooks: int = hooks
        return self._paths is not None

    def notify(self, message: str) -> None:
        if message not in self._notified:
            self._notified.add(message)
            warnings.warn(f"qlinear: {message}", stacklevel=2)

    def convert(self, *arguments: Any, **keywords: Any) -> Any:
        """Stands in for Module._apply, so that moving the model off a GPU leaves nothing of it there."""
        self._forget()
        return type(self.model)._apply(self.model, *arguments, **keywords)

    def start_generating(self, *arguments: Any, **keywords: Any) -> Any:
        """Stands in for a check that `generate` makes once, since its first call may look like any other step."""
        self._last_cache = None
        return private_names.check_generate_keywords(self.model, *arguments, **keywords)

    def _forget(self) -> None:
        self._paths = self._patches = self._fingerprint = self._last_cache = None

    def _try_fast(self, model: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        tokens, embeddings = arguments[0] if arguments else keywords.get("input_ids"), keywords.get("inputs_embeds")
        inputs: Any = embeddings if tokens is None else tokens
        if (tokens is None) == (embeddings is None) or inputs.ndim != 2 + (tokens is None) or inputs.numel() == 0:
            return None  # for transformers to refuse
        cache: Any = next((keywords[name] for name in CACHE_KEYWORDS if keywords.get(name) is not None), None)
        continues = cache is not None and self._last_cache is not None and self._last_cache() is cache
        self.refresh(is_step=continues and inputs.shape[1] == 1)
        if cache is None and self._paths is not None:
            cache = DynamicCache(config=model.config)
        self._last_cache = weakref.ref(cache) if isinstance(cache, Cache) else None
        if self._paths is None:
            return None

        mask, positions = keywords.get("attention_mask"), keywords.get("position_ids")
        keep = keywords.get("logits_to_keep", 0)
        others = {name: value for name, value in keywords.items() if name not in OWN_KEYWORDS}
        if len(arguments) > 1 or not isinstance(keep, int):
            others["positional arguments" if len(arguments) > 1 else "logits_to_keep to a tensor"] = True
        if cause := eligibility.call_obstacle(model, inputs, mask, positions, cache, others):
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
        return {"_model": self.model, "_cache_keyword": self._cache_keyword, "_notified": self._notified}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _model=weakref.ref(state["_model"]), _lock=threading.Lock())
        self._forget()


def _on_device_of(tensor: Tensor) -> contextlib.AbstractContextManager[Any]:
    return torch.cuda.device(tensor.device) if tensor.is_cuda else contextlib.nullcontext()
