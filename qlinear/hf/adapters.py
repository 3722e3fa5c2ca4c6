"""Loads a PEFT adapter whole, or leaves the model as it was."""

import inspect
from collections.abc import Callable
from typing import Any

from qlinear.notices import some_of

STORED_ADAPTER = "checkpoint"  # the name of one that came in the model's folder


def load_whole_adapter(load: Callable[..., Any], model: Any, *arguments: Any, **keywords: Any) -> Any:
    """PEFT and transformers only log the tensors that fit no layer, and the adapter then does nothing there."""
    result = load(model, *arguments, **keywords)
    if homeless := sorted(getattr(result, "unexpected_keys", ())):
        if hasattr(model, "unload") and len(model.peft_config) == 1:  # a PeftModel has rebuilt the model within it
            model.unload()
        else:
            call = inspect.signature(load).bind(model, *arguments, **keywords)
            model.delete_adapter(call.arguments.get("adapter_name") or "default")
            unwrap_if_unadapted(model)
        raise ValueError(
            f"the adapter was not loaded, since the model has no layer for some of its tensors{some_of(homeless)}. "
            "If it was trained on another class, load that one, as with qlinear.from_pretrained(..., "
            "model_class=AutoModelForCausalLM). If on layers that are quantized here, keep those float with skip=[...]"
        )
    return result


def unwrap_if_unadapted(model: Any) -> None:
    """Deleting the last adapter leaves PEFT's layers around the model's own."""
    for name, module in list(model.named_modules()) if not getattr(model, "peft_config", None) else ():
        if hasattr(module, "get_base_layer") and not name.endswith(".base_layer"):
            model.set_submodule(name, module.get_base_layer())
