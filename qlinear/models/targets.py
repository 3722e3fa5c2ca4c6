"""Chooses the layers to quantize, and the scheme of each. Every way of quantizing goes through here."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn

from qlinear.layers.floats import has_own_forward, linear_base
from qlinear.layers.linear import QuantLinear
from qlinear.models.anatomy import (
    block_lists,
    is_indexer,
    is_outside,
    is_router,
    joined,
    tied_weights,
    transformers_models,
)
from qlinear.models.experts import replaced_with
from qlinear.models.rules import Choice, Rules
from qlinear.models.stacks import expert_names, is_stacked_experts, stacked_parameters
from qlinear.models.writes import written_layers
from qlinear.notices import Notices
from qlinear.number_types import Number
from qlinear.scheme import Scheme

NAMED, TIED, EMBEDDING = "named in skip", "its weight is tied to another module's", "an embedding"
DONE = "already quantized"
OUTSIDE = "outside the decoder's blocks; name it in include to quantize it"
LONE = "cannot be replaced in place; pass the module that holds it"
HOOKED = "has forward hooks, which would be lost"
ROUTER = "an MoE router"  # tiny, and an error there changes which experts run
INDEXER = "picks the tokens that attention sees"  # likewise
FOR_VLLM = "vLLM could not serve it quantized so; name it in include to quantize it"
# Parents that compute with their children's weights instead of calling them.
WEIGHT_READERS = (nn.MultiheadAttention,)


class Target(NamedTuple):
    """A linear layer, or a stack of experts."""

    names: list[str]  # a shared module has several
    choices: dict[str, Choice]  # by a layer's name within it: "" or, for an expert, "3.up_proj"


@dataclass
class Selection:
    targets: list[Target] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)  # name: reason
    notices: Notices = field(default_factory=Notices)

    def choices(self) -> dict[str, Choice]:
        return {joined(names[0], part): choice for names, parts in self.targets for part, choice in parts.items()}

    def surprises(self) -> Notices:
        """What stays float, but for what users expect to: a head, embeddings, routers and whatever they skip."""
        found = Notices()
        for name, reason in self.skipped.items():
            in_a_block = any(map(str.isdecimal, name.split(".")))
            if reason == LONE or (
                in_a_block and reason not in (NAMED, TIED, EMBEDDING, ROUTER, INDEXER, FOR_VLLM, DONE)
            ):
                found.add(f"these weights stay float ({reason})", name)
        return found

    def require_dynamic(self) -> None:
        if any(choice.static for choice in self.choices().values()):
            raise ValueError("static_activations needs calibration text, which `qlinear quantize` takes")


def select_layers(model: nn.Module, rules: Rules, stored_name: Callable[[str], str] = str) -> Selection:
    """`model` may be on the meta device. A pattern may match a module's name or its `stored_name` in the files."""
    names_of: dict[nn.Module, list[str]] = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        names_of[module].append(name)
    spellings = {  # of each module, and of each layer that a stack of experts would become
        (module, part): [one for name in names for one in (joined(name, part), stored_name(joined(name, part)))]
        for module, names in names_of.items()
        for part in _parts(module)
        if rules.patterns
    }
    rules.check_patterns({spelling for names in spellings.values() for spelling in names})

    selection, survey = Selection(), _Survey(model, names_of, rules.default.scheme)
    spared = {module: survey.why_spared(names) for module, names in names_of.items() if _is_candidate(module)}
    # "mlp" is not meant for the router within it, nor "self_attn" for the vision tower.
    broad = {
        pattern
        for (module, _), names in spellings.items()
        if module in spared and spared[module] is None
        for pattern in rules.matching(names)
    }
    used = set()
    for module, names in names_of.items():
        if module not in spared:
            selection.skipped |= survey.other_weights(module, names)
            continue
        obstacle, choices, reasons = survey.obstacle(module, names), {}, {}
        for part in _parts(module):
            own = spellings.get((module, part), [])
            pattern = next((one for one in rules.matching(own) if not spared[module] or one not in broad), None)
            usual = None if pattern else spared[module]
            if reason := NAMED if rules.skips(own) else usual if usual == ROUTER else obstacle or usual:
                reasons[part] = reason
            else:
                choices[part] = rules.choice_for(pattern)
                used.add(pattern)
        if choices:
            selection.targets.append(Target(names, choices))
        else:
            reasons = {"": min(reasons.values())}
        selection.skipped |= {joined(name, part): reason for name in names for part, reason in reasons.items()}
    for pattern, _ in rules.layers:
        if pattern not in used:
            notice = "these patterns change nothing, as their layers stay float or an earlier rule wins"
            selection.notices.add(notice, pattern)
    return selection


def _is_candidate(module: nn.Module) -> bool:
    return bool(linear_base(module)) or is_stacked_experts(module)


def _parts(module: nn.Module) -> Iterable[str]:
    return expert_names(module) if is_stacked_experts(module) else [""]


class _Survey:
    """What the model says of its layers, whatever the patterns."""

    def __init__(self, model: nn.Module, modules: Iterable[nn.Module], scheme: Scheme) -> None:
        self._model = model
        # PEFT writes to the layer under an adapter only to undo a merge, and a quantized one takes none.
        self._written = {name for name in written_layers(model) if not name.endswith(".base_layer")}
        self._owners = Counter(_storage(weight) for module in modules for weight in module.parameters(recurse=False))
        self._tied: set[str] = set()
        self._outside: set[str] = set()
        self._floats_in_vllm: set[str] = set()
        for prefix, inner in transformers_models(model):
            self._tied |= {joined(prefix, name) for tie in tied_weights(inner).items() for name in tie}
            self._floats_in_vllm |= _floats_in_vllm(inner.config.model_type, scheme)
            blocks, head = block_lists(inner), inner.get_output_embeddings()
            self._outside |= {
                joined(prefix, name)
                for name, module in inner.named_modules(remove_duplicate=False)
                if module is head or is_outside(name, blocks)
            }

    def why_spared(self, names: list[str]) -> str | None:
        """Why the layer stays float unless it is named."""
        if self._outside.issuperset(names):
            return OUTSIDE
        if any(map(is_indexer, names)):
            return INDEXER
        if self._floats_in_vllm.intersection(names[0].split(".")):
            return FOR_VLLM
        return ROUTER if any(is_router(self._model, name) for name in names) else None

    def obstacle(self, module: nn.Module, names: list[str]) -> str | None:
        """Why a QuantLinear could not stand in for it."""
        if has_own_forward(module, linear_base(module) or type(module)):
            return "has its own forward"
        if not linear_base(module):
            return self._obstacle_to_experts(module, names[0])
        weight = module._parameters.get("weight")
        if any(f"{name}.weight" in self._tied for name in names) or (
            weight is not None and self._owners[_storage(weight)] > 1
        ):
            return TIED
        if any(isinstance(self._model.get_submodule(name.rpartition(".")[0]), WEIGHT_READERS) for name in names):
            return "its parent reads the weight directly"
        if self._written.intersection(names):
            return "the model writes to its weight"
        if any(map(self._is_adapter, names)):
            return "part of an adapter"
        if module._forward_hooks or module._forward_pre_hooks:
            return HOOKED
        return None

    def other_weights(self, module: nn.Module, names: list[str]) -> dict[str, str]:
        if isinstance(module, QuantLinear):
            return dict.fromkeys(names, DONE)
        matrices = [name for name, weight in module.named_parameters(names[0], recurse=False) if weight.ndim >= 2]
        if isinstance(module, nn.Embedding):
            return dict.fromkeys(matrices, EMBEDDING)
        routes = matrices and is_router(self._model, names[0])
        return dict.fromkeys(matrices, ROUTER if routes else "a weight outside any linear layer")

    def _obstacle_to_experts(self, module: nn.Module, name: str) -> str | None:
        if "" in (places := replaced_with(self._model, name)):
            return LONE
        if any(one._forward_hooks or one._forward_pre_hooks for one in map(self._model.get_submodule, places)):
            return HOOKED
        if f"{name}.down_proj" in self._tied:
            return TIED
        if name.endswith(".base_layer"):
            return "an adapter adds to their floats; quantize first, and add the adapter then"
        own = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
        return "has other tensors than its experts'" if len(own) > len(stacked_parameters(module)) else None

    def _is_adapter(self, name: str) -> bool:
        """As PEFT's `q_proj.lora_A.default`."""
        *owner, kind, _ = ["", *name.split(".")]
        return kind in getattr(self._model.get_submodule(joined(*owner)), "adapter_layer_names", ())


def _floats_in_vllm(model_type: str, scheme: Scheme) -> set[str]:
    """The names of small parts whose quantizing would keep vLLM from serving the whole."""
    if model_type == "gpt_oss" and scheme.weights is Number.MXFP4:  # its own format has only experts
        return {"self_attn"}
    if model_type.startswith("qwen3_5") and scheme.block_rows > 1:  # it fuses these, and each is lower than a block
        return {"in_proj_b", "in_proj_a"}
    return {"mamba"} if model_type == "jamba" else set()


def _storage(tensor: Tensor) -> Any:
    """Equal for tied weights, whether they share the parameter or only its memory."""
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return id(tensor)
    return tensor.device, tensor.data_ptr()
