"""Every private name of transformers, PEFT and vLLM that qlinear uses. The tests try each on old and new releases."""

from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor


def model_from_config(kind: Any, config: Any, **keywords: Any) -> Any:
    return kind._from_config(config, **keywords)


def registered_configs(mapping: Any) -> dict[str, type]:
    """The classes that other libraries have put into CONFIG_MAPPING, where they hide transformers' own."""
    return mapping._extra_content  # type: ignore[no-any-return]


def optional_tensors(model: Any) -> Collection[str]:
    """Patterns of those that a checkpoint may lack."""
    return model._keys_to_ignore_on_load_missing or ()


def set_optional_tensors(model: Any, patterns: Collection[str]) -> None:
    model._keys_to_ignore_on_load_missing = set(patterns)


def ignored_tensors(model: Any) -> Collection[str]:
    """Patterns of those that a checkpoint may have in vain."""
    return model._keys_to_ignore_on_load_unexpected or ()


def kept_in_float32(model: Any, dtype: Any) -> Collection[str]:
    """Patterns of those that stay float32 in a model that is loaded in this type."""
    return model._get_dtype_plan(dtype)  # type: ignore[no-any-return]


def mark_initialized(module_or_tensor: Any, *, initialized: bool = True) -> None:
    """transformers leaves what is so marked alone, and fills the rest with random numbers."""
    module_or_tensor._is_hf_initialized = initialized


def set_conversions_on_saving(model: Any, *, usual: bool) -> None:
    """Whether saving renames and splits tensors as is usual for the architecture, or not at all."""
    model._weight_conversions = None if usual else []


def has_loaded_adapter(model: Any) -> bool:
    return bool(getattr(model, "_hf_peft_config_loaded", False))


def take_callers_keywords(keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Removes what pipelines and Auto classes add to `from_pretrained`. Returns any adapter, and its keywords."""
    for name in ("_from_auto", "_from_pipeline", "_commit_hash"):
        keywords.pop(name, None)
    of_adapter = dict(keywords.pop("adapter_kwargs", None) or {})
    return of_adapter.pop("_adapter_model_path", None), of_adapter


def device_mesh(model: Any) -> Any:
    return model._device_mesh


def attention_name(config: Any) -> str:
    return config._attn_implementation or "eager"


def hub_kernels(module: Any) -> Collection[Any]:
    """The modules that stand for functions which a kernel from the hub may replace."""
    return vars(module).get("_kernel_funcs", {}).values()  # type: ignore[no-any-return]


def set_implementations(config: Any, attention: str, experts: str | None = None) -> None:
    """Of this config alone, and not of those within it."""
    config._attn_implementation_internal = attention
    if experts is not None:
        config._experts_implementation_internal = experts


def settings_of(config: Any) -> dict[str, Any]:
    """Without the implementation of float experts, which `generate` switches back and forth."""
    return {**vars(config), "_experts_implementation_internal": None}


def takes_any_attention(model: Any) -> bool:
    """Whether it hands all that its attention depends on to a registered function."""
    return bool(model._supports_attention_backend or (model._supports_sdpa and model._can_set_attn_implementation()))


def takes_static_cache(model: Any) -> bool:
    return bool(model._can_compile_fullgraph)


def set_criteria_maker(model: Any, make: Callable[..., Any]) -> None:
    """Has `generate` call `make` once at its start, in place of `stopping_criteria`."""
    vars(model)["_get_stopping_criteria"] = make


def stopping_criteria(model: Any, *arguments: Any, **keywords: Any) -> Any:
    return type(model)._get_stopping_criteria(model, *arguments, **keywords)


def expert_gate(module: Any) -> Any:
    """From the joined gate and up projections to the activation. None unless the module is a stack of experts."""
    return getattr(module, "_apply_gate", None)


def post_expert_norm(module: Any, y: Tensor, experts: Tensor) -> Tensor:
    return module._apply_post_expert_norm(y, experts)  # type: ignore[no-any-return]


def peft_targets(tuner: Any, config: Any, name: str) -> bool:
    return bool(tuner._check_target_module_exists(config, name))


def require_quant_method(layer: Any) -> None:
    """In vLLM, DeepSeek-V3's fused projection goes around its method if it was built with a bf16 weight."""
    if getattr(layer, "_use_min_latency_gemm", False):
        layer._use_min_latency_gemm = False
