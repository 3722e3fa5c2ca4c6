"""Lets PEFT attach its adapters to quantized layers. It runs once a program imports PEFT.

PEFT has no registry of layer types: it asks isinstance(layer, nn.Linear), in many places. A QuantLinear answers yes
only while PEFT is asking, since other code takes an nn.Linear for a float layer whose weight it may write.
"""

import functools
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from qlinear import private_names
from qlinear.hf.adapters import STORED_ADAPTER
from qlinear.layers.experts import QuantExperts
from qlinear.layers.linear import QuantLinear
from qlinear.layers.sharded import is_sharded
from qlinear.notices import some_of
from qlinear.plugins.transformers import override

UNFIT_FOR_STACKS = ("lora_dropout", "use_dora", "lora_bias")


def teach(tuner: Any) -> None:
    """Wraps the method of PEFT's BaseTuner that every way of adding or loading an adapter goes through, and merging."""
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
        from qlinear.plugins.peft_experts import posing_as_stacks  # PEFT is whole only by now

        # PEFT refuses these for any stack, and would then adapt none of the other layers either.
        config = self.peft_config[adapter_name]
        unfit = [key for key in UNFIT_FOR_STACKS if getattr(config, key, None)]
        unfit = [] if getattr(config, "target_parameters", None) else unfit
        with posing_as_stacks(model, adaptable=not unfit), _posing_as_linear(model):
            result = inject(self, model, adapter_name, *arguments, **keywords)
        _refuse_full_training(model)
        _report_experts(self, self.peft_config[adapter_name], model, unfit)
        return result

    tuner.inject_adapter = inject_adapter
    override(tuner, "merge_and_unload", _merge_and_unload)


def _merge_and_unload(*arguments: Any, **keywords: Any) -> nn.Module:
    from qlinear.plugins.peft_merge import merge_and_unload

    return merge_and_unload(*arguments, **keywords)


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


def _report_experts(tuner: Any, config: Any, model: nn.Module, unfit: list[str]) -> None:
    """For most architectures, PEFT itself takes the name of an expert's layer to mean its stack."""
    blocks = {name: one for name, one in model.named_modules() if isinstance(one, QuantExperts)}
    translated = (
        set(config.target_parameters or ()) & {"gate_up_proj", "up_proj", "down_proj"} if unfit and blocks else ()
    )
    if translated:  # so that the saved config describes the saved weights
        config.target_parameters = sorted(set(config.target_parameters) - translated)
    missed = [
        name
        for name, block in blocks.items()
        if not name.endswith(".base_layer")
        and (
            translated
            or any(private_names.peft_targets(tuner, config, f"{name}.{one}") for one in [*block.layers()][:3])
        )
    ]
    if missed:
        remedy = [f"leave out {key}" for key in unfit]
        remedy += [] if translated else ["pass target_parameters=['experts.gate_up_proj', 'experts.down_proj']"]
        warnings.warn(
            f"qlinear: the adapter does not reach these experts{some_of(missed)}. "
            f"To adapt them with LoRA, {' and '.join(remedy)}",
            stacklevel=1,
        )


def _refuse_full_training(model: nn.Module) -> None:
    quantized = (name for name, one in model.named_modules() if isinstance(one, QuantLinear | QuantExperts))
    if names := [*{name.partition(".modules_to_save.")[0]: None for name in quantized if ".modules_to_save." in name}]:
        raise ValueError(
            f"PEFT would train these modules in full (modules_to_save), but their weights are quantized and so frozen"
            f"{some_of(names)}. Load the model again, and keep them float with skip=[...]"
        )
