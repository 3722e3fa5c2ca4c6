"""The attention and mask functions under which a decode step is recorded, so that attention is one node."""

import inspect
import sys
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from qlinear.acceleration.recorder import active
from qlinear.kernels import decoder

UNDERSTOOD = ("dropout", "scaling", "softcap", "s_aux", "is_causal", "sliding_window")  # the mask has the last two


def step_implementation(plain: str) -> str:
    """The name of the one that equals `plain`. Only sdpa differs from eager: it ignores soft caps and sinks."""
    return "qlinear_step" if plain == "sdpa" else "qlinear_step_with_options"


def _register(plain: str) -> None:
    def attention(module: nn.Module, *tensors: Any, **options: Any) -> Any:
        home = sys.modules[type(module).__module__]
        stock = sdpa_attention_forward if plain == "sdpa" else home.eager_attention_forward
        named = inspect.signature(stock).parameters.keys() - UNDERSTOOD
        is_usual = len(tensors) == 4 and not options.get("dropout") and all(options.get(name) is None for name in named)
        if not (is_usual and _has_kernel(*tensors)):
            return stock(module, *tensors, **options)
        queries, _, values, _ = tensors
        scale = options.get("scaling")
        cap, sinks = (None, None) if plain == "sdpa" else (options.get("softcap"), options.get("s_aux"))
        arguments = *tensors, queries.shape[-1] ** -0.5 if scale is None else scale, cap or 0.0, sinks
        attended = active.get().fake(queries, (queries.shape[0], 1, queries.shape[1], values.shape[-1]))
        return active.get().call(decoder.attend, arguments, attended), None

    AttentionInterface.register(step_implementation(plain), attention)
    AttentionMaskInterface.register(step_implementation(plain), _mask)


def _mask(**options: Any) -> Any:
    """Never None, since it hides the empty slots."""
    return masking_utils.eager_mask(**options | {"allow_is_bidirectional_skip": False})


def _has_kernel(queries: Tensor, keys: Tensor, values: Tensor, mask: Any) -> bool:
    heads = queries, keys, values
    return (
        all(one.ndim == 4 and one.dtype == queries.dtype for one in heads)
        and all(decoder.takes(one, decoder.MOST_HEAD_COLUMNS) for one in heads)
        and queries.shape[2] == 1
        and keys.shape[1] == values.shape[1]
        and isinstance(mask, Tensor)
        and (mask.ndim, mask.stride(-1)) == (4, 1)
        and mask.shape[-1] == keys.shape[2]
        and mask.dtype == queries.dtype
    )


_register("sdpa")
_register("eager")
