"""Steps in around methods of every transformers model, where the model has a quantized layer.

A quantizer's hooks are not enough. They are not told where a model is saved, and a model has none if a QuantLinear
was put into it by hand, or by quantizing only one of its parts.
"""

import functools
from collections.abc import Callable
from typing import Any

from qlinear.hf import require_transformers
from qlinear.hf.adapters import load_whole_adapter
from qlinear.layers.linear import QuantLinear, has_quantized_layers


def override(owner: Any, name: str, ours: Callable[..., Any]) -> None:
    """`ours` is called with the original method, and then with its arguments."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(model: Any, *arguments: Any, **keywords: Any) -> Any:
        call = functools.partial(ours, original) if has_quantized_layers(model) else original
        return call(model, *arguments, **keywords)

    setattr(owner, name, method)


def teach(model_class: Any) -> None:
    override(model_class, "save_pretrained", _save)
    override(model_class, "dequantize", _dequantize)
    override(model_class, "resize_token_embeddings", _resize)
    override(model_class, "load_adapter", load_whole_adapter)


def _save(original: Callable[..., Any], model: Any, *arguments: Any, **keywords: Any) -> None:
    require_transformers()
    from qlinear.hf.save import save_pretrained

    save_pretrained(original, model, *arguments, **keywords)


def _dequantize(original: Callable[..., Any], model: Any, dtype: Any = None) -> Any:
    require_transformers()
    from qlinear.hf.dequantize import dequantize

    return dequantize(model, dtype)


def _resize(
    original: Callable[..., Any], model: Any, new_num_tokens: int | None = None, *arguments: Any, **keywords: Any
) -> Any:
    """transformers would grow the embedding, and only then fail on the head."""
    head, padded = model.get_output_embeddings(), any(arguments[:1]) or keywords.get("pad_to_multiple_of")
    if isinstance(head, QuantLinear) and (padded or new_num_tokens not in (None, head.out_features)):
        raise ValueError(
            "the head is quantized, so it cannot take other tokens. Nothing was changed. Start from the float model, "
            "and keep the head float with skip=['lm_head'] or resize before quantizing"
        )
    return original(model, new_num_tokens, *arguments, **keywords)
