"""What `save_pretrained` writes for a model with quantized layers."""

import copy
import inspect
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import GenerationConfig, PreTrainedConfig
from transformers.core_model_loading import revert_weight_conversion
from transformers.integrations.accelerate import load_offloaded_parameter

from qlinear import private_names
from qlinear.checkpoints.folders import CONFIG, staged, weight_files
from qlinear.checkpoints.read import open_checkpoint
from qlinear.checkpoints.registry import stored_tensors, write_in
from qlinear.formats.base import UnfitError, Writer
from qlinear.formats.kv_cache import KvCache
from qlinear.formats.settings import read_json
from qlinear.hf.adapters import STORED_ADAPTER, unwrap_if_unadapted
from qlinear.hf.companions import drop_local_paths
from qlinear.hf.describe import quantization_settings
from qlinear.hf.gpt_oss import fits_own_format, in_stacks
from qlinear.hf.match import has_stand_in
from qlinear.hf.names import EXPERT, SaveNames
from qlinear.hf.portability import as_single_experts
from qlinear.hf.quantizer import Quantizer, attach_quantizer
from qlinear.hf.survey import survey_of
from qlinear.kernels.layout import BUFFERS
from qlinear.kernels.packed import PackedLayer
from qlinear.layers.linear import QuantLinear
from qlinear.layers.sharded import is_sharded
from qlinear.models.anatomy import tied_weights
from qlinear.models.stacks import is_stacked_experts, stacked_parameters
from qlinear.notices import some_of
from qlinear.number_types import Number


def save_pretrained(original: Callable[..., Any], model: Any, *arguments: Any, **keywords: Any) -> None:
    """Lets transformers' own method write our tensors aside, and moves its files into place once they are whole."""
    call = inspect.signature(original).bind(model, *arguments, **keywords)
    target, given, variant = (call.arguments.get(key) for key in ("save_directory", "state_dict", "variant"))
    target, only_adapter = Path(str(target)), private_names.has_loaded_adapter(model)
    attach_quantizer(model)
    unwrap_if_unadapted(model)
    quantizer = model.hf_quantizer
    _check_savable(model, target, only_adapter)

    def outdated(folder: Path) -> list[Path]:
        if not (folder / CONFIG).exists():  # only an adapter, or this is not the main process
            return []
        if variant and weight_files(target) and _settings_in(target) != _settings_in(folder):
            raise ValueError(
                f"{target} has other weights, which this model's config would not fit; choose another folder"
            )
        return weight_files(target, variant)

    try:
        quantizer.state_to_save = given if only_adapter else _portable_state(model, given or model.state_dict())
        target.mkdir(parents=True, exist_ok=True)
        with staged(target, outdated) as folder:
            call.arguments["save_directory"] = str(folder)
            original(*call.args, **call.kwargs)
            drop_local_paths(folder / CONFIG)
    finally:
        quantizer.state_to_save = None


def _settings_in(folder: Path) -> Any:
    return read_json(folder / CONFIG).values.get("quantization_config")


def _check_savable(model: Any, target: Path, only_adapter: bool) -> None:
    if is_sharded(model):
        raise ValueError(
            "a quantized model that is sharded for tensor parallelism cannot be saved. Load it in one process, "
            "which gives the same weights, and save that; or use `qlinear quantize`"
        )
    if not isinstance(model.hf_quantizer, Quantizer):
        raise ValueError("another package has quantized this model too, and no format holds both kinds of layer")
    if only_adapter and STORED_ADAPTER in model.active_adapters():
        raise ValueError(
            "this model came with an adapter in its folder, and only that would be saved. Merge it into the float "
            f"model and quantize that; or save the weights alone, after model.delete_adapter({STORED_ADAPTER!r})"
        )
    if only_adapter:
        return
    if any(name.endswith(".base_layer") for name, _ in model.named_modules()):
        raise ValueError(
            "PEFT has wrapped this model's layers, so the folder would not load. Save the adapter through the "
            "model that get_peft_model returned, and the quantized weights after its unload()"
        )
    if model.config.name_or_path and target.resolve() == Path(model.config.name_or_path).resolve():
        _check_nothing_is_lost(model, target)


def _check_nothing_is_lost(model: Any, source: Path) -> None:
    try:
        match = survey_of(open_checkpoint(source), model.config, trusted=False, model_class=type(model)).match
    except (ValueError, OSError):  # there is no checkpoint any more
        return
    if lost := match.unused + match.kv_scales * (model.hf_quantizer.kv_cache is None):
        raise ValueError(
            f"{source} has tensors that this model did not load, and they would be lost{some_of(lost)}. "
            "Choose another folder"
        )


def _portable_state(model: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """The tensors under their names in the files. Puts the matching quantization config into the model's config."""
    layers = {name: one for name, one in model.named_modules(remove_duplicate=False) if isinstance(one, QuantLinear)}
    state = {name: load_offloaded_parameter(model, name) if one.is_meta else one for name, one in state.items()}
    names, packed, quantizer = SaveNames(model), {}, model.hf_quantizer
    kv_cache = quantizer.kv_cache or KvCache({}, None, {})
    kept = dict(kv_cache.scales)
    for name, layer in layers.items():
        if missing := [key for key in layer.state_dict() if f"{name}.{key}" not in state]:
            raise ValueError(f"state_dict lacks {name}.{missing[0]}; a quantized model is saved whole")
        stored, own = names.stored(name), {key: state.pop(f"{name}.{key}") for key in layer.state_dict()}
        buffers: dict[str, Any] = {key: own[key] for key in BUFFERS if key in own}
        packed[stored] = PackedLayer(layer.packed._replace(**buffers), layer.scheme)
        kept |= {f"{stored}.bias": own["bias"].clone()} if "bias" in own else {}

    kinds = {name: layer.scheme.weights for name, layer in layers.items()}

    def write(writer: Writer | None) -> dict[str, Tensor]:
        tensors = {
            key: value.clone() if writer is None else value  # a layer may be shared
            for name, one in packed.items()
            for key, value in stored_tensors(writer, name, one).items()
        }
        tensors = dict(in_stacks(writer, model, kinds, (tensors | kept).items()))
        tensors |= _stored_floats(model, dict(state), names, writer)
        _set_quantization_config(model, quantization_settings(model, writer, layers, tensors, kv_cache))
        if writer is not None:
            writer.notices.warn()
        return tensors

    _keep_generation_config_savable(model)
    obstacles: list[str] = []
    for candidate in (
        [quantizer.save_format] if quantizer.save_format else _likely_formats(model, kinds, packed.values())
    ):
        try:
            tensors = write_in(candidate, write)
            break
        except UnfitError as error:
            if quantizer.save_format:
                raise
            obstacles.append(str(error))
    if obstacles:
        only = ", which plain transformers refuses and only qlinear loads" * (candidate == "packed")
        warnings.warn(f"qlinear: saving in the {candidate} format{only}: {'; '.join(obstacles)}", stacklevel=1)
    return tensors


def _likely_formats(model: Any, kinds: Mapping[str, Number], layers: Iterable[PackedLayer]) -> list[str]:
    """In order of preference."""
    if not any(kind.is_fp4 for kind in kinds.values()):
        return ["compressed-tensors", "gptq", "packed"]
    own = ["mxfp4"] * fits_own_format(model, kinds)
    return [
        *own,
        *["modelopt"] * any(one.packed.global_scale_multiplies() for one in layers),
        "compressed-tensors",
        "packed",
    ]


class _AsLoaded(GenerationConfig):  # type: ignore[misc]
    def validate(self, strict: bool = False, **keywords: Any) -> None:
        super().validate(strict=False, **keywords)


def _keep_generation_config_savable(model: Any) -> None:
    """transformers loads settings, such as a lone temperature, that it refuses to save; and stops halfway."""
    try:
        if model.can_generate():
            model.generation_config.validate(strict=True)
    except ValueError:
        model.generation_config = _AsLoaded.from_dict(model.generation_config.to_dict())


def _stored_floats(model: Any, state: dict[str, Tensor], names: SaveNames, writer: Writer | None) -> dict[str, Tensor]:
    """Names the float tensors here, so that they agree with the quantized ones whatever the caller's keywords."""
    for target, source in tied_weights(model).items():
        if target in state and source in state and model.get_parameter(target) is model.get_parameter(source):
            del state[target]
    experts = {}
    for key in [key for key in state if EXPERT.fullmatch(key)]:  # float, among quantized ones
        module, _, role = key.rpartition(".")
        experts[f"{names.stored(module)}.{role}"] = state.pop(key)
    for name, module in model.named_modules() if writer and writer.name == "compressed-tensors" else ():
        for key in [f"{name}.{role}" for role in stacked_parameters(module)]:
            if has_stand_in(module):
                experts |= as_single_experts(f"{names.stored(name)}.{key.rpartition('.')[2]}", state.pop(key))
            elif is_stacked_experts(module) and names.reads_single_experts:
                experts[key] = state.pop(key)  # see `restacked`
    private_names.set_conversions_on_saving(model, usual=True)
    state = revert_weight_conversion(model, state)
    private_names.set_conversions_on_saving(model, usual=False)  # they are done
    return state | experts


def _set_quantization_config(model: Any, settings: dict[str, Any]) -> None:
    """On a copy of the config, which the caller may have built other models from."""
    copies: dict[int, Any] = {}
    for module in model.modules():
        if isinstance(config := vars(module).get("config"), PreTrainedConfig):
            module.config = copy.deepcopy(config, copies)
    for part in filter(None, map(vars(model.config).get, model.config.sub_configs)):
        part.name_or_path = ""  # which transformers drops only from the outermost
    for part in filter(None, (model.config, getattr(model.config, "text_config", None))):  # see `rewrite`
        part.quantization_config = settings
