"""qlinear's side of transformers' quantizer interface.

Importing transformers' own registry imports this, so whatever needs more of transformers is imported late.
"""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from qlinear import private_names
from qlinear.hf.placeholder import ROOM, Placeholder
from qlinear.models.rules import Patterns, Rules, as_list, load_rules
from qlinear.notices import Notices
from qlinear.scheme import OPTIONS, given_options

if TYPE_CHECKING:
    from qlinear.formats.kv_cache import KvCache
    from qlinear.hf.fill import Filling
    from qlinear.hf.match import Match

METHOD = "qlinear"


@register_quantization_config(METHOD)
class QuantizationConfig(QuantizationConfigMixin):  # type: ignore[misc]
    """For transformers' `from_pretrained(float_checkpoint, quantization_config=...)`, as `quantize_model` takes it."""

    def __init__(
        self,
        scheme: str | os.PathLike[str] = "w4a16",
        *,
        skip: Patterns = (),
        include: Patterns = (),
        quant_method: str = METHOD,
        **options: Any,
    ) -> None:
        if not isinstance(scheme, str | os.PathLike):
            raise TypeError(f"scheme must be a preset's name, such as 'w4a16', or a file, not {type(scheme).__name__}")
        self.quant_method, self.scheme = METHOD, os.fspath(scheme)
        self.skip, self.include = as_list(skip), as_list(include)
        self.__dict__.update(given_options(options))
        self.rules()

    def rules(self) -> Rules:
        return load_rules(self.scheme, self.skip, self.include, **{key: getattr(self, key, None) for key in OPTIONS})


class Request(QuantizationConfigMixin):  # type: ignore[misc]
    """What qlinear.from_pretrained sends to the quantizer, by way of transformers."""

    def __init__(self, match: "Match | None", wanted: QuantizationConfig | None) -> None:
        self.quant_method, self.contents = METHOD, (match, wanted)


class InMemory(QuantizationConfigMixin):  # type: ignore[misc]
    """Describes a loaded model's state_dict, in case something saves that without asking the quantizer."""

    def __init__(self) -> None:
        self.quant_method = METHOD

    def to_dict(self) -> dict[str, Any]:
        from qlinear.checkpoints.packed import packed_settings

        return packed_settings()


@register_quantizer(METHOD)
class Quantizer(HfQuantizer):  # type: ignore[misc]
    save_format: str | None = None  # None: the first format that holds every layer exactly
    kv_cache: "KvCache | None" = None  # the checkpoint's, to save again
    state_to_save: dict[str, Tensor] | None = None  # only while saving
    is_trainable = is_compileable = True

    def __init__(self, quantization_config: Any, **_: Any) -> None:
        # transformers is never handed a quantized tensor, and so treats every checkpoint as float.
        super().__init__(InMemory(), pre_quantized=False)
        self._match: Match | None = None
        self._wanted = quantization_config if isinstance(quantization_config, QuantizationConfig) else None
        if isinstance(quantization_config, Request):
            self._match, self._wanted = quantization_config.__dict__.pop("contents")  # it is about to be deep-copied
        self._filling: Filling | None = None
        self._shapes: dict[str, Any] = {}

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: list[str] | None = None, **_: Any
    ) -> None:
        from qlinear.hf.fill import Filling, FromFloats, FromQuantized
        from qlinear.hf.parallel import Sharding, is_tensor_parallel

        sharded = is_tensor_parallel(model.config)
        match, wanted = self._match, self._wanted
        if match is None:
            _require_floats([Path(file) for file in checkpoint_files or () if str(file).endswith(".safetensors")])
        notices = Notices() if match is None else match.notices
        if match is not None and match.layers:
            self._filling = FromQuantized(model, match, wanted and wanted.rules().default.scheme)
        elif wanted is not None:
            self._filling = FromFloats(model, notices, wanted.rules(), match)
        else:
            self._filling = Filling(model, notices)
        if sharded:
            self._filling.sharding = Sharding(model, notices)
        self._shapes = {name: tensor.shape for name, tensor in model.named_parameters()}
        self._optional = private_names.optional_tensors(model)
        private_names.set_optional_tensors(model, [*self._optional, rf"\.{ROOM}$"])

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        from qlinear.formats.settings import CheckpointError

        filling, shapes = self._filling, self._shapes
        self._filling, self._match, self._shapes = None, None, {}  # the model keeps this object
        private_names.set_optional_tensors(model, self._optional)
        for name, tensor in model.named_parameters():  # with a quantizer, transformers 5.17 checks no shape
            if tensor.shape != shapes.get(name, tensor.shape):
                raise CheckpointError(
                    f"{name} loads as {list(tensor.shape)}, but the config calls for {list(shapes[name])}"
                )
        if filling is not None:
            filling.finish()
        attach_quantizer(model)
        model.is_quantized = False  # or transformers would refuse .half() and .float(), which are safe here

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return self._filling is not None and param_name in self._filling.awaited

    def get_quantize_ops(self) -> Any:
        return self._filling

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        if param_name.endswith(f".{ROOM}"):
            owner = model.get_submodule(param_name.rpartition(".")[0])
            return owner.size if isinstance(owner, Placeholder) else param.element_size()
        return 0 if self.param_needs_quantization(model, param_name) else param.element_size()

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor] | None, dict[str, str]]:
        return self.state_to_save, {}

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True


def attach_quantizer(model: Any) -> None:
    """To a transformers model with quantized layers, and to each model within it."""
    from transformers import PreTrainedModel

    for part in model.modules():
        if isinstance(part, PreTrainedModel):
            part.hf_quantizer = getattr(part, "hf_quantizer", None) or Quantizer(None)


def _require_floats(paths: list[Path]) -> None:
    """Where a checkpoint's config does not say that it is quantized, transformers would cast its codes to floats."""
    from qlinear.checkpoints.files import TensorFiles
    from qlinear.formats.tensors import FLOATS

    files = TensorFiles(paths, Path())
    for name, entry in files.entries.items():
        if "weight" in name.rpartition(".")[2] and len(entry.shape) > 1 and entry.dtype not in FLOATS:
            raise files.error(name, f"is {entry}, so the checkpoint is quantized already. Use qlinear.from_pretrained")
