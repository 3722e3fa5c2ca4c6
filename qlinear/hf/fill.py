"""The two ways in which a loading model gets its quantized layers: from a quantized checkpoint, or from floats."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils.logging import tqdm

from qlinear.checkpoints.source import LayerSource
from qlinear.formats.fusion import sharing_global_scales
from qlinear.formats.settings import CheckpointError
from qlinear.hf.match import Match
from qlinear.hf.names import SaveNames
from qlinear.hf.parallel import Build, Sharding
from qlinear.hf.placeholder import Placeholder, leave_stand_in
from qlinear.kernels.layout import pack
from qlinear.layers.experts import QuantExperts
from qlinear.layers.floats import is_conv1d, weight_shape
from qlinear.layers.linear import QuantLinear
from qlinear.models.anatomy import joined
from qlinear.models.convert import require_finite
from qlinear.models.experts import replace_experts
from qlinear.models.rules import Rules
from qlinear.models.stacks import expert_linears, is_stacked_experts, linear_from, slices_of, stacked_parameters
from qlinear.models.targets import Target, select_layers
from qlinear.notices import Notices
from qlinear.plain import packable
from qlinear.quantize.fp4_rounding import peak_of
from qlinear.quantize.rounding import quantize_weight
from qlinear.scheme import Scheme


class Filling:
    """Puts placeholders into an empty model, and swaps the layers in once transformers has finished."""

    def __init__(self, model: Any, notices: Notices) -> None:
        self.model, self.notices = model, notices
        self.awaited: set[str] = set()  # parameters that transformers should hand over instead of keeping
        self.sharding: Sharding | None = None
        self._stand_ins: list[tuple[nn.Module, str]] = []

    def _leave_stand_in(self, module: nn.Module, role: str) -> None:
        leave_stand_in(module, role)
        self._stand_ins.append((module, role))

    def finish(self) -> None:
        while self._stand_ins:  # whose placeholders refer to this object, and so to the model
            delattr(*self._stand_ins.pop())
        if self.sharding is not None:
            self.sharding.deal_experts()
        places: dict[Placeholder, list[str]] = {}
        for name, module in self.model.named_modules(remove_duplicate=False):
            if isinstance(module, Placeholder):
                places.setdefault(module, []).append(name)
        # The largest come first, while there is most room for their scratch. Experts follow block by block, so that
        # each block's layers reuse the memory that joining the last one's has freed.
        blocks = [module for module in self.model.modules() if isinstance(module, QuantExperts)]
        members = {layer: block for block in blocks for layer in block.layers().values() if layer in places}
        ordered = [*sorted(places.keys() - members.keys(), key=lambda one: (-one.size, places[one])), *members]
        last_members = {block: layer for layer, block in members.items()}
        for placeholder in tqdm(ordered, desc="Loading quantized layers") if ordered else ():
            layer = placeholder.fill()
            for name in places[placeholder]:
                self.model.set_submodule(name, layer)
            if (block := members.get(placeholder)) and last_members[block] is placeholder:
                block.regroup()
        self.notices.warn()


class FromQuantized(Filling):
    def __init__(self, model: Any, match: Match, scheme: Scheme | None) -> None:
        super().__init__(model, match.notices)
        self._scheme = scheme
        for name in match.stacks:
            roles = list(stacked_parameters(model.get_submodule(name)))
            replace_experts(model, name)
            for role in roles:
                self._leave_stand_in(model.get_submodule(name), role)
        for name, source in match.layers.items():
            make = functools.partial(self._load, name, source, model.get_submodule(name).weight.dtype)
            model.set_submodule(name, Placeholder(source.recipe.size, make))
        for target in match.untied:
            del model.all_tied_weights_keys[target]
            model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False

    def _load(self, name: str, source: LayerSource, dtype: torch.dtype, device: torch.device) -> nn.Module:
        bias = source.load_bias(device)
        bias = bias if bias is None else bias.to(dtype)
        if self.sharding is None:
            return QuantLinear(*source.load(device, self.notices, self._scheme), bias, dtype)
        with source.stored.blame(source.recipe.codes):
            whole = packable(source.runnable(source.recipe.read(device), self.notices, self._scheme))
        return self.sharding.pack(name, *whole)(bias, dtype)


class FromFloats(Filling):
    """transformers hands over each weight as it reads it, so that only those which share a global scale are ever held
    together as floats."""

    def __init__(self, model: Any, notices: Notices, rules: Rules, match: Match | None) -> None:
        super().__init__(model, notices)
        self._match = match
        self._transposed: set[str] = set()
        self._weights: dict[str, tuple[Build, torch.dtype]] = {}
        self._biases: dict[str, Tensor] = {}
        self._shapes: dict[str, torch.Size] = {}
        self._failure: Exception | None = None
        selection = select_layers(model, rules, SaveNames(model).stored)
        selection.require_dynamic()
        self._choices = selection.choices()
        shared = sharing_global_scales({name: choice.scheme for name, choice in self._choices.items()})
        self._companions, self._held = {name: names for names in shared for name in names}, dict[str, Tensor]()
        for target in selection.targets:
            self._await(target)
        notices |= selection.notices | selection.surprises()

    def convert(self, tensors: dict[str, Any], missing_keys: set[str], **unused: Any) -> dict[str, Tensor]:
        """What transformers calls. Returns the tensors that it should keep after all."""
        kept = {}
        for name, tensor in tensors.items():
            if name not in self.awaited:
                kept[name] = tensor
                continue
            self.awaited.remove(name)
            missing_keys.discard(name)
            owner, _, role = name.rpartition(".")
            module = self.model.get_submodule(owner)
            delattr(module, role)
            self._leave_stand_in(module, role)
            try:
                if self._failure is None:
                    self._receive(name, module, tensor[0] if isinstance(tensor, list) else tensor)
            except Exception as error:  # transformers would replace it with one that names no cause
                self._failure = error
        return kept

    def finish(self) -> None:
        if self._failure is not None:
            raise self._failure
        if self.awaited:
            raise self._error(min(self.awaited), "is missing. If that layer is meant to be new, name it in skip=[...]")
        require_finite(self.model)
        super().finish()

    def _await(self, target: Target) -> None:
        names = target.names
        name, module = names[0], self.model.get_submodule(names[0])
        owner: nn.Module
        if is_stacked_experts(module):
            parameters, layers = stacked_parameters(module), expert_linears(module).items()
            placeholders = {part: self._placeholder(joined(name, part), layer) for part, layer in layers}
            owner = replace_experts(self.model, name, placeholders)
        else:
            parameters, owner = dict(module.named_parameters(recurse=False)), self._placeholder(name, module)
            self._transposed |= {name} if is_conv1d(module) else set()
        for alias in names:
            self.model.set_submodule(alias, owner)
        for role, parameter in parameters.items():
            setattr(owner, role, parameter)
            self.awaited.add(f"{name}.{role}")
            self._shapes[f"{name}.{role}"] = parameter.shape

    def _placeholder(self, name: str, linear: nn.Module) -> Placeholder:
        choice, weight = self._choices.get(name), linear.get_parameter("weight")
        size = weight.nbytes if choice is None else choice.scheme.stored_bytes(*weight_shape(linear))
        return Placeholder(size, functools.partial(self._assemble, name))

    def _receive(self, name: str, module: nn.Module, tensor: Tensor) -> None:
        owner, _, role = name.rpartition(".")
        if tensor.shape != self._shapes[name]:
            raise self._error(name, f"is {list(tensor.shape)}, but the config calls for {list(self._shapes[name])}")
        if isinstance(module, Placeholder):
            parts = [(owner, role, tensor.T if owner in self._transposed and role == "weight" else tensor)]
        else:
            parts = [
                (f"{owner}.{part}", kind, values) for part, kind, values in slices_of(module.stacking, role, tensor)
            ]
        for layer, kind, values in parts:
            if not values.isfinite().all():
                raise self._error(name, f"holds NaN or infinity, as {values.dtype}")
            if self.sharding is not None and not self.sharding.holds(layer):
                continue
            if kind == "bias":
                self._biases[layer] = values
            else:
                self._hold(layer, values)

    def _hold(self, name: str, values: Tensor) -> None:
        self._held[name], names = values, self._companions.get(name, [name])
        if all(one in self._held for one in names):
            peak = max(peak_of(self._held[one]) for one in names) if len(names) > 1 else None
            for one in names:
                values = self._held.pop(one)
                self._weights[one] = self._quantize(one, values, peak), values.dtype

    def _quantize(self, name: str, values: Tensor, peak: float | None) -> Build:
        if name not in self._choices:  # an expert that stays float beside quantized ones
            floats = values.clone(memory_format=torch.contiguous_format)
            return lambda bias, _: linear_from(floats, None if bias is None else bias.clone())
        scheme = self._choices[name].scheme
        weight = quantize_weight(values, scheme, peak=peak)
        if self.sharding is None:
            return functools.partial(QuantLinear, pack(weight, scheme), scheme)
        return self.sharding.pack(name, weight, scheme)

    def _error(self, name: str, cause: str) -> CheckpointError:
        if self._match is None:
            return CheckpointError(f"{self.model.name_or_path}: {name} {cause}")
        stored = self._match.found.get(name, name)
        return self._match.files.error(stored, cause if stored == name else f"is part of {name}, which {cause}")

    def _assemble(self, name: str, device: torch.device) -> nn.Module:
        build, dtype = self._weights.pop(name)
        return build(self._biases.pop(name, None), dtype).to(device)
