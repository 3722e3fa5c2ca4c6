"""What `save_pretrained` writes for a model with quantized layers."""

import copy
import sys
import warnings
from collections.abc import Collection
from typing import Any

from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedConfig
from transformers.core_model_loading import revert_weight_conversion
from transformers.integrations.accelerate import load_offloaded_parameter

from qlinear.formats.packed import PackedLayer, packed_settings
from qlinear.formats.registry import SAVE_FORMATS, stored_tensors, write_in
from qlinear.formats.stored import UnfitError, Writer
from qlinear.integrations.blueprint import remove_quantization_config
from qlinear.integrations.matching import tied_weights
from qlinear.integrations.naming import EXPERT, SaveNames
from qlinear.kernels.layout import BUFFERS
from qlinear.layer import QuantLinear
from qlinear.quantize.experts import is_unstacked_experts


def portable_state(model: Any, save_format: str | None) -> dict[str, Tensor]:
    """The tensors under their names in the files. Puts the matching quantization config into the model's config."""
    layers = {name: one for name, one in model.named_modules(remove_duplicate=False) if isinstance(one, QuantLinear)}
    state = {
        name: load_offloaded_parameter(model, name) if tensor.is_meta else tensor
        for name, tensor in model.state_dict().items()
    }
    names, packed = SaveNames(model), {}
    tensors: dict[str, Tensor] = {}
    for name, layer in layers.items():
        stored, own = names.stored(name), {key: state.pop(f"{name}.{key}") for key in layer.state_dict()}
        buffers = {key: own[key] for key in BUFFERS if key in own}
        packed[stored] = PackedLayer(layer._packed()._replace(**buffers), layer.scheme)
        tensors |= {f"{stored}.bias": own["bias"].clone()} if "bias" in own else {}
    floats = {names.stored(name): name for name in float_layers(model, layers)}

    def write(writer: Writer | None) -> tuple[dict[str, Tensor], dict[str, Any]]:
        written = {
            key: value for name, one in packed.items() for key, value in stored_tensors(writer, name, one).items()
        }
        if writer is None:
            return {key: value.clone() for key, value in written.items()}, packed_settings()  # a layer may be shared
        note_other_loaders(model, writer)
        writer.notices.warn()
        return written, writer.settings(list(floats), floats | dict(zip(packed, layers, strict=True)))

    obstacles: list[str] = []
    for candidate in ([save_format] if save_format else SAVE_FORMATS) if layers else ():
        try:
            written, settings = write_in(candidate, write)
        except UnfitError as error:
            if save_format:
                raise
            obstacles.append(str(error))
            continue
        if obstacles:
            only = ", which only qlinear loads" * (candidate == "packed")
            warnings.warn(f"qlinear: saving in the {candidate} format{only}: {'; '.join(obstacles)}", stacklevel=1)
        _set_quantization_config(model, settings)
        tensors |= written
        break
    else:
        _set_quantization_config(model, None)
    _keep_generation_config_savable(model)
    return _stored_floats(model, state, names) | tensors


def float_layers(model: Any, quantized: Collection[str]) -> list[str]:
    """The modules that another loader might take for linear layers, such as routers, and that are not quantized."""
    return [
        name
        for name, module in model.named_modules(remove_duplicate=False)
        if name not in quantized
        and not isinstance(module, nn.Embedding)
        and getattr(module._parameters.get("weight"), "ndim", 0) == 2
    ]


def note_other_loaders(model: Any, writer: Writer) -> None:
    if writer.name == "compressed-tensors" and hasattr(sys.modules[type(model).__module__], "Conv1D"):
        cause = "the compressed-tensors package passes over Conv1D layers"
    elif any(map(is_unstacked_experts, model.modules())) and not SaveNames(model).reads_single_experts:
        cause = "transformers reads this architecture's experts only as float stacks"
    else:
        return
    notice = f"{cause}, so plain transformers would give them random weights. Use qlinear.from_pretrained to load this"
    writer.notices.add(notice, type(model).__name__)


class _AsLoaded(GenerationConfig):  # type: ignore[misc]
    def validate(self, strict: bool = False, **keywords: Any) -> None:
        super().validate(False, **keywords)


def _keep_generation_config_savable(model: Any) -> None:
    """transformers loads settings, such as a lone temperature, that it refuses to save; and stops halfway."""
    try:
        if model.can_generate():
            model.generation_config.validate(strict=True)
    except ValueError:
        model.generation_config = _AsLoaded.from_dict(model.generation_config.to_dict())


def _stored_floats(model: Any, state: dict[str, Tensor], names: SaveNames) -> dict[str, Tensor]:
    """Names the float tensors here, so that they agree with the quantized ones whatever the caller's keywords."""
    for target, source in tied_weights(model).items():
        if target in state and source in state and model.get_parameter(target) is model.get_parameter(source):
            del state[target]
    experts = {key: state.pop(key) for key in list(state) if EXPERT.fullmatch(key)}  # float, among quantized ones
    model._weight_conversions = None  # the architecture's usual ones
    state = revert_weight_conversion(model, state)
    model._weight_conversions = []  # and transformers has none left to revert
    for key, tensor in experts.items():
        module, _, role = key.rpartition(".")
        state[f"{names.stored(module)}.{role}"] = tensor
    return state


def _set_quantization_config(model: Any, settings: dict[str, Any] | None) -> None:
    """On a copy of the config, which the caller may have built other models from."""
    copies: dict[int, Any] = {}
    for module in model.modules():
        if isinstance(config := vars(module).get("config"), PreTrainedConfig):
            module.config = copy.deepcopy(config, copies)
    remove_quantization_config(model.config)
    if settings is not None:
        model.config.quantization_config = settings
