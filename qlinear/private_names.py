"""Every private name of transformers and PEFT that qlinear uses. CI tries each on the oldest and newest release."""

from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor


def model_from_config(kind: Any, config: Any, **keywords: Any) -> Any:
    return kind._from_config(config, **keywords)


def optional_tensors(model: Any) -> Collection[str]:
    """Patterns of those that a checkpoint may lack."""
    return model._keys_to_ignore_on_load_missing or ()


def set_optional_tensors(model: Any, patterns: Collection[str]) -> None:
    model._keys_to_ignore_on_load_missing = set(patterns)


def ignored_tensors(model: Any) -> Collection[str]:
    """Patterns of those that a checkpoint may have in vain."""
    return model._keys_to_ignore_on_load_unexpected or ()


def mark_initialized(module_or_tensor: Any, *, initialized: bool = True) -> None:
    """transformers leaves what is so marked alone, and fills the rest with random numbers."""
    module_or_tensor._is_hf_initialized = initialized


def set_conversions_on_saving(model: Any, *, usual: bool) -> None:
    """Whether saving renames and splits tensors as is usual for the architecture, or not at all."""
    model._weight_conversions = None if usual else []


def has_loaded_adapter(model: Any) -> bool:
    return bool(getattr(model, "_hf_peft_config_loaded", False))


def device_mesh(model: Any) -> Any:
    return model._device_mesh


def attention_name(config: Any) -> str:
    return config._attn_implementation or "eager"


def hub_kernels(module: Any) -> Collection[Any]:
    """The modules that stand for functions which a kernel from the hub may replace."""
    return vars(module).get("_kernel_funcs", {}).values()  # type: ignore[no-any-return]


def before_generating(model: Any, check: Callable[..., Any]) -> None:
    """Has `generate` call `check` once at its start, in place of `check_generate_keywords`."""
    vars(model)["_validate_model_kwargs"] = check


def check_generate_keywords(model: Any, *arguments: Any, **keywords: Any) -> Any:
    return type(model)._validate_model_kwargs(model, *arguments, **keywords)


def expert_gate(module: Any) -> Any:
    """From the joined gate and up projections to the activation. None unless the module is a stack of experts."""
    return getattr(module, "_apply_gate", None)


def post_expert_norm(module: Any, y: Tensor, experts: Tensor) -> Tensor:
    return module._apply_post_expert_norm(y, experts)  # type: ignore[no-any-return]


def peft_targets(tuner: Any, config: Any, name: str) -> bool:
    return bool(tuner._check_target_module_exists(config, name))
