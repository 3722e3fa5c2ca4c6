"""Lets PEFT attach its adapters to quantized layers. It runs once a program imports PEFT.

PEFT has no registry of layer types: it asks isinstance(layer, nn.Linear), in many places. A QuantLinear answers yes
only while PEFT is asking, since other code takes an nn.Linear for a float layer whose weight it may write.
"""

import functools
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from qlinear import private_names
from qlinear.hf.adapters import STORED_ADAPTER
from qlinear.layers.linear import QuantLinear
from qlinear.layers.sharded import is_sharded
from qlinear.models.experts import STACKS, is_unstacked_experts
from qlinear.notices import some_of


def teach(tuner: Any) -> None:
    """Wraps the method of PEFT's BaseTuner that every way of adding or loading an adapter goes through."""
    if (inject := getattr(tuner, "inject_adapter", None)) is None:
        return  # PEFT will say that it does not support our layers

    @functools.wraps(inject)
    def inject_adapter(self: Any, model: nn.Module, adapter_name: str, *arguments: Any, **keywords: Any) -> Any:
        if not _layers(model):
            return inject(self, model, adapter_name, *arguments, **keywords)
        stored = getattr(model, "peft_config", {}).get(STORED_ADAPTER)
        if stored is not None and stored != self.peft_config[adapter_name]:
            del vars(model)["peft_config"][adapter_name]
            raise ValueError(
                "this model came with an adapter in its folder, which another would switch off. Merge that one into "
                f"the float model first, or drop it with model.delete_adapter({STORED_ADAPTER!r})"
            )
        if is_sharded(model):
            raise ValueError(
                "a quantized model that is sharded for tensor parallelism takes no adapter. "
                "Load it with device_map instead"
            )
        stacks = {name: module for name, module in model.named_modules() if is_unstacked_experts(module)}
        if named := _stacked_targets(self.peft_config[adapter_name], stacks):
            raise ValueError(
                f"quantized experts take no adapter, but this one has target_parameters for them{some_of(named)}. "
                "Keep them float with skip=['experts'], or merge the adapter into the float model and quantize that"
            )
        with _out_of_sight(stacks.values()), _posing_as_linear(model):
            result = inject(self, model, adapter_name, *arguments, **keywords)
        _refuse_full_training(model)
        _report_experts(self, self.peft_config[adapter_name], stacks)
        return result

    tuner.inject_adapter = inject_adapter


def _layers(model: nn.Module) -> dict[str, QuantLinear]:
    return {name: module for name, module in model.named_modules() if isinstance(module, QuantLinear)}


@contextmanager
def _posing_as_linear(model: nn.Module) -> Iterator[None]:
    layers = _layers(model).values()
    poses = {kind: type(kind.__name__, (kind, nn.Linear), {}) for kind in set(map(type, layers))}
    for layer in layers:
        layer.__class__ = poses[type(layer)]
    try:
        yield
    finally:
        for layer in _layers(model).values():  # PEFT may have copied some
            if type(layer) in poses.values():
                layer.__class__ = type(layer).__bases__[0]


@contextmanager
def _out_of_sight(stacks: Collection[nn.Module]) -> Iterator[None]:
    """PEFT would train adapters on single experts, and then lose them: it loads those of experts only into stacks."""
    experts = [stack.requires_grad_(False)._modules for stack in stacks]
    for stack in stacks:
        stack._modules = {}
    try:
        yield
    finally:
        for stack, own in zip(stacks, experts, strict=True):
            stack._modules = own


def _stacked_targets(config: Any, stacks: Collection[str]) -> list[str]:
    """The config's target_parameters that the experts would have as floats."""
    names = [f".{stack}.{projection}" for stack in stacks for projection in STACKS]
    targets = getattr(config, "target_parameters", None) or ()
    return sorted(target for target in targets if any(name.endswith(f".{target}") for name in names))


def _report_experts(tuner: Any, config: Any, stacks: dict[str, nn.Module]) -> None:
    unmet = _stacked_targets(config, stacks)  # which PEFT has made of target_modules
    if unmet:  # so that the saved config describes the saved weights
        config.target_parameters = sorted(set(config.target_parameters) - set(unmet))
    first_experts = (
        f"{stack}.0.{name}" for stack, module in stacks.items() for name in _layers(module.get_submodule("0"))
    )
    if unmet or any(private_names.peft_targets(tuner, config, name) for name in first_experts):
        warnings.warn(
            f"qlinear: quantized experts take no adapter, and are left as they are{some_of(list(stacks))}. "
            "To adapt them, keep them float with skip=['experts']",
            stacklevel=1,
        )


def _refuse_full_training(model: nn.Module) -> None:
    if names := [name.partition(".modules_to_save.")[0] for name in _layers(model) if ".modules_to_save." in name]:
        raise ValueError(
            f"PEFT would train these modules in full (modules_to_save), but their weights are quantized and so frozen"
            f"{some_of(names)}. Load the model again, and keep them float with skip=[...]"
        )
