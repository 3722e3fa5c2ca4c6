"""Applies a model's tensor-parallel plan to its quantized layers. transformers applies it to everything else."""

import functools
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from qlinear import private_names
from qlinear.activations import StaticRange
from qlinear.hf.placeholder import Placeholder
from qlinear.kernels.layout import pack
from qlinear.layers.experts import QuantExperts
from qlinear.layers.linear import QuantLinear
from qlinear.layers.sharded import Ranks, ShardedExperts, ShardedLinear, Split
from qlinear.notices import Notices
from qlinear.scheme import Scheme
from qlinear.slicing import column_obstacle, cut_columns, cut_rows
from qlinear.weight import QuantizedWeight

# transformers names a style after the transposed weight: "colwise" splits our rows.
STYLES = {
    "colwise": {"by_columns": False, "takes_part": False, "gives_part": True},
    "colwise_gather_output": {"by_columns": False, "takes_part": False, "gives_part": False},
    "colwise_rep": {"by_columns": False, "takes_part": False, "gives_part": False},
    "rowwise": {"by_columns": True, "takes_part": True, "gives_part": False},
    "rowwise_split_input": {"by_columns": True, "takes_part": False, "gives_part": False},
    "rowwise_rep": {"by_columns": True, "takes_part": False, "gives_part": False},
}
LATENT = "mla_kv_a_proj"
WHOLE = (None, "replicate", LATENT)
HARMLESS_AROUND = (None, "replicate", "local_params")  # styles of a parent that leave its children's results alone
OTHER_SIZES = ("fsdp_size", "dp_replicate_size", "pp_size", "ep_size")

Build = Callable[[Tensor | None, torch.dtype], nn.Module]  # from the whole bias and the model's type


def is_tensor_parallel(config: Any) -> bool:
    """Refuses the other things that a DistributedConfig can ask for."""
    distributed = getattr(config, "distributed_config", None)
    others = [name for name in OTHER_SIZES if (getattr(distributed, name, None) or 1) > 1]
    if others or getattr(distributed, "enable_expert_parallel", False):
        raise ValueError(
            f"qlinear shards a model by tp_size alone, which spreads its experts too. "
            f"Leave out {' and '.join(others) or 'enable_expert_parallel'}"
        )
    return (getattr(distributed, "tp_size", None) or 1) > 1


class Sharding:
    """transformers makes the mesh and settles the plan after the placeholders are in, so both are read late."""

    def __init__(self, model: Any, notices: Notices) -> None:
        self._model, self._notices = model, notices
        self._stacks = {name: module for name, module in model.named_modules() if isinstance(module, QuantExperts)}
        for name, module in model.named_modules():
            if isinstance(module, Placeholder) or name in self._stacks:
                _hide_parameters(module)

    @functools.cached_property
    def _ranks(self) -> Ranks:
        mesh = private_names.device_mesh(self._model)
        return Ranks(mesh["tp"] if mesh.ndim > 1 else mesh)

    def holds(self, name: str) -> bool:
        """False for the layers of another rank's experts."""
        stack, _, index = name.rpartition(".")[0].rpartition(".")
        return stack not in self._stacks or bool(self._ranks.holds(int(index)))

    def deal_experts(self) -> None:
        """Replacing the module also drops the sum that transformers has wrapped around it, for its own shards."""
        for name, whole in self._stacks.items():
            if "ep_router" in self._model.tp_plan.values():
                raise ValueError(f"{name}: quantized experts cannot follow an 'ep_router'; take that out of tp_plan")
            self._model.set_submodule(name, ShardedExperts(whole, self._ranks).eval())

    def pack(self, name: str, weight: QuantizedWeight, scheme: Scheme, static: StaticRange | None = None) -> Build:
        """Packs this rank's shard of a whole weight."""
        (n, k), style, ranks = weight.values.shape, self._checked_style(name), self._ranks
        if style in WHOLE:
            return functools.partial(self._whole_layer, style, pack(weight, scheme, static), scheme)
        split = Split(name, n, k, ranks, **STYLES[str(style)])
        if split.by_columns and (cause := column_obstacle(weight, scheme, static is not None, ranks.part_length(k))):
            split = replace(split, by_columns=False)
            if split.takes_part:
                self._notices.add(
                    f"these layers gather their input, at the cost of one more exchange, as {cause}", name
                )
        self._check_sizes(split)
        if split.by_columns:
            weight, scheme = cut_columns(weight, scheme, ranks.part(k))
        else:
            weight, scheme = cut_rows(weight, scheme, ranks.part(n))
        return functools.partial(ShardedLinear, pack(weight, scheme, static), scheme, split=split)

    def _style(self, name: str) -> str | None:
        return self._model.tp_plan.get(re.sub(r"\.\d+(?=\.|$)", ".*", name))  # type: ignore[no-any-return]

    def _checked_style(self, name: str) -> str | None:
        style, parts = self._style(name), name.split(".")
        parents = [".".join(parts[:count]) for count in range(1, len(parts))]
        allowed: dict[str, tuple[str | None, ...]] = {
            parent: (None, "moe_tp_experts") if parent in self._stacks else HARMLESS_AROUND for parent in parents
        }
        allowed[name] = (None,) if self._stacks.keys() & parents else (*WHOLE, *STYLES)
        allowed |= dict.fromkeys((f"{name}.weight", f"{name}.bias"), (None, style))
        for place, styles in allowed.items():
            if self._style(place) not in styles:
                raise ValueError(
                    f"{name} is quantized, and cannot be sharded with {place} as {self._style(place)!r}. "
                    f"Pass a tp_plan that gives linear layers one of {', '.join(STYLES)}, or use device_map"
                )
        return style

    def _check_sizes(self, split: Split) -> None:
        ranks, (parent, _, leaf) = split.ranks, split.name.rpartition(".")
        for length, is_cut in ((split.n, not split.by_columns), (split.k, split.by_columns or split.takes_part)):
            if is_cut and ranks.part_length(length) * (ranks.size - 1) >= length:
                raise ValueError(
                    f"{split.name} is [{split.n}, {split.k}], which leaves some of {ranks.size} ranks with nothing. "
                    "Lower tp_size"
                )
        head = getattr(self._model.get_submodule(parent), "head_dim", None)
        has_heads = split.gives_part and leaf in ("q_proj", "k_proj", "v_proj") and head and split.n % head == 0
        if head and has_heads and split.n // head % ranks.size:
            raise ValueError(
                f"{split.name}: tp_size={ranks.size} does not divide the number of its heads, {split.n // head}"
            )

    def _whole_layer(self, style: str | None, *arguments: Any) -> QuantLinear:
        layer = QuantLinear(*arguments)
        if style == LATENT:
            rotary = self._model.config.get_text_config().qk_rope_head_dim
            layer.register_forward_hook(functools.partial(_share_rotary_part, self._ranks, rotary))
        return layer


def _hide_parameters(module: nn.Module) -> None:
    """transformers loads buffers whole, and only a whole weight gets the scales that it would get in one process."""
    for name, parameter in list(module.named_parameters(recurse=False)):
        delattr(module, name)
        module.register_buffer(name, parameter.detach())
    vars(module).update(in_features=None, out_features=None)  # which a style looks for, though it reads neither yet


def _share_rotary_part(ranks: Ranks, width: int, module: nn.Module, inputs: Any, y: Tensor) -> Tensor:
    """In latent attention, that part goes straight to each rank's own heads."""
    return torch.cat([y[..., :-width], ranks.share(y[..., -width:])], -1) if y.requires_grad else y
