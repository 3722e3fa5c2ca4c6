"""QuantExperts: all the routed experts of an MoE block, on grouped kernels."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from qlinear.kernels import cpu, expert_plans
from qlinear.kernels import experts as expert_ops
from qlinear.kernels.experts import Gate
from qlinear.layers.dispatch import is_offloaded
from qlinear.layers.expert_layers import Expert, layers_from_quantized
from qlinear.layers.grouped import GroupedLinear, fetched, is_fused, most_direct_pairs, obstacle
from qlinear.layers.invariance import set_batch_invariant
from qlinear.layers.linear import INPUT_DTYPES
from qlinear.layers.views import watch
from qlinear.number_types import FLOAT_TYPES
from qlinear.scheme import Scheme, load_scheme

GATED, UNGATED, DOWN = ("gate_proj", "up_proj"), ("up_proj",), ("down_proj",)


class Recipe(NamedTuple):
    """What a block computes around its projections."""

    gate: Callable[..., Tensor] = Gate()  # of the first projections' products. Only a Gate runs in a kernel
    is_gated: bool = True
    weighs_inputs: bool = False  # whether a routing weight multiplies the expert's input, and not its output
    finish: Callable[[Tensor, Tensor], Tensor] | None = None  # of the last products, and each one's expert


class Update(NamedTuple):
    """What an adapter adds to the products of these layers, from their input and each row's expert."""

    names: tuple[str, ...]
    terms: Callable[[Tensor, Tensor], Sequence[Tensor]]


class Weights(NamedTuple):
    """What one call multiplies by."""

    projections: list[GroupedLinear | None]  # None for one whose layers must run one by one
    places: Tensor  # of the chosen experts within those
    most_direct_pairs: int


class QuantExperts(nn.Module):
    """y[t] = sum over j of weights[t, j] * down[e](gate(gate_proj[e](x[t]), up_proj[e](x[t]))), where e = index[t, j].

    Each projection of all the experts is one packed weight. A child such as `3.down_proj` is a view of its part, which
    gives it a name in files and in patterns. Layers that cannot share a weight run one expert at a time.
    """

    stacking: Any = None  # in a transformers model, how the floats were stacked

    def __init__(self, layers: Mapping[str, nn.Module], recipe: Recipe = Recipe()) -> None:  # noqa: B008
        """`layers` has names such as "3.up_proj"."""
        super().__init__()
        self._grouped: dict[tuple[str, ...], GroupedLinear] = {}
        self.recipe = recipe
        self.sides: tuple[tuple[str, ...], ...] = (GATED if recipe.is_gated else UNGATED, DOWN)
        self.expert_names = tuple(dict.fromkeys(name.partition(".")[0] for name in layers))
        for name in self.expert_names:
            self.add_module(name, nn.Module())
        for name, layer in layers.items():
            self.set_submodule(name, layer)
        self._reported: set[str] = set()
        self.regroup()

    @classmethod
    def from_quantized(
        cls,
        gate_up: Sequence[Expert],
        down: Sequence[Expert],
        scheme: str | Scheme = "w4a16",
        *,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        order: str = "halves",
        weighs_inputs: bool = False,
        batch_invariant: bool = False,
        **options: Any,
    ) -> "QuantExperts":
        """Packs the experts, on the device of their values.

        Args:
            gate_up: each expert's (values, scales), as `QuantLinear.from_quantized` takes them, and then any zeros
                or nvfp4's global_scale. The values are [2 * inner, hidden], or [inner, hidden] for ungated experts.
            down: the same, with values of [hidden, inner].
            scheme: a preset's name.
            gate_up_bias: [experts, rows of gate_up].
            down_bias: [experts, hidden].
            order: of gate_up's rows, with the gate first: "halves", "interleaved" or "ungated".
            weighs_inputs: whether a routing weight multiplies the expert's input, and not its output.
            batch_invariant: whether a token's bits must not depend on the other tokens, or on their count.
            options: the scheme's, such as `group_size`, and the fields of `Gate`, such as `activation`.
        """
        gate = Gate(**{one.name: options.pop(one.name) for one in fields(Gate) if one.name in options})
        if gate.offset and order == "ungated":
            raise ValueError("offset is only for gated experts")
        layers = layers_from_quantized(gate_up, down, gate_up_bias, down_bias, order, load_scheme(scheme, **options))
        for layer in layers.values():
            layer.batch_invariant = batch_invariant
        return cls(layers, Recipe(gate, order != "ungated", weighs_inputs))

    @property
    def num_experts(self) -> int:
        return len(self.expert_names)

    @property
    def batch_invariant(self) -> bool:
        """As that of a QuantLinear."""
        self._follow_changes()
        return self._is_invariant

    @batch_invariant.setter
    def batch_invariant(self, wanted: bool) -> None:
        set_batch_invariant(self, wanted)

    def forward(
        self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, updates: Sequence[Update] = ()
    ) -> Tensor:
        """From [tokens, hidden], with both others [tokens, top_k]. An index that is no expert's adds nothing."""
        x, index, weights, recipe = hidden_states, top_k_index, top_k_weights, self.recipe
        self._follow_changes()
        self._check(x, index, weights)
        if x.dtype is torch.float32 and x.is_cuda and torch.is_autocast_enabled("cuda"):
            x = x.to(torch.get_autocast_dtype("cuda"))
        (first, down), places, direct_pairs = self._fetch(index) if self._is_offloaded else self._at_hand(index)
        trains = torch.is_grad_enabled() and (x.requires_grad or weights.requires_grad)
        as_one = first and down and first.kernel_dtypes == down.kernel_dtypes
        if not (first and down and as_one and isinstance(recipe.gate, Gate)) or recipe.finish or updates or trains:
            return self._in_stages(x, index, weights, updates, (first, down), places)
        weights = weights.float() if is_fused(x) and weights.dtype not in FLOAT_TYPES else weights
        return first.run(
            expert_ops.whole_block,
            expert_ops.whole_block_in_torch,
            *(x.contiguous(), places.contiguous(), weights.contiguous()),
            *(*first.arguments(x), *down.arguments(x), first.count),
            *(*recipe.gate.arguments(), recipe.is_gated, recipe.weighs_inputs, direct_pairs),
        )

    def kernels_for(self, pairs: int) -> tuple[str, ...]:
        """The names of both projections' kernels, for this many 16-bit tokens times top_k."""
        grouped = [one for one in self.projections() if one and one.is_planned]
        outlines, gpu = [one.outline for one in grouped], grouped and grouped[0].target()[0]
        names = iter(
            expert_plans.kernel_names(gpu, outlines, self.num_experts, pairs, self._is_invariant) if gpu else ()
        )
        on_cpu = any(one and one.layers[0].codes.is_cpu for one in self.projections())
        cpu_plan = cpu.plan_for(invariant=self._is_invariant)
        otherwise = cpu.kernel_for(-(-pairs // self.num_experts), None, cpu_plan) if on_cpu else cpu.REFERENCE
        return tuple(next(names, otherwise) if one else "one by one" for one in self.projections())

    def projections(self) -> list[Any]:
        """The two GroupedLinear, or None for one whose layers cannot share a weight."""
        self._follow_changes()
        return [self._grouped.get(names) for names in self.sides]

    def obstacle(self) -> str | None:
        """Why some of its layers run one by one, if they do."""
        self._follow_changes()
        return next(iter(self._obstacles.values()), None)

    def layers(self) -> dict[str, nn.Module]:
        names = [f"{expert}.{name}" for expert in self.expert_names for side in self.sides for name in side]
        return {name: self.get_submodule(name) for name in names}

    def regroup(self) -> None:
        """Joins the layers as they are now, where they allow it. A call does so too, after any change."""
        for module in (*map(self.get_submodule, self.expert_names), *self.layers().values()):
            watch(module, self._let_go)
        before, joined, self._obstacles = self._grouped, {}, {}
        for names in self.sides:
            parts, grouped = self._parts(names), before.pop(names, None)
            if cause := obstacle(parts):
                self._obstacles[names] = cause
            else:
                joined[names] = grouped if grouped and grouped.holds(parts) else GroupedLinear(parts)
        self._grouped, self._most_direct_pairs = joined, most_direct_pairs(joined.values())
        self._is_offloaded = any(map(is_offloaded, self.layers().values()))
        self._is_invariant = any(getattr(one, "batch_invariant", False) for one in self.modules() if one is not self)
        self._is_stale = False

    def __repr__(self) -> str:
        """As a list, which shows one expert for all that are alike."""
        listed = repr(nn.ModuleList(map(self.get_submodule, self.expert_names)))
        return listed.replace("ModuleList(", f"{type(self).__name__}(\n  {self.recipe.gate}", 1)

    def _at_hand(self, index: Tensor) -> Weights:
        return Weights([self._usable(names) for names in self.sides], index, self._most_direct_pairs)

    @torch.compiler.disable
    def _fetch(self, index: Tensor) -> Weights:
        """Of offloaded experts, only those that have tokens."""
        present = (index >= 0) & (index < self.num_experts)
        chosen = index[present].unique() if present.any() else index.new_zeros(1)
        sides = [[parts[expert] for expert in chosen.tolist()] for parts in map(self._parts, self.sides)]
        projections = [fetched(parts, self.num_experts) for parts in sides]
        places = torch.searchsorted(chosen, index.contiguous()).where(present, -1)
        return Weights(projections, places, most_direct_pairs(projections))

    def _in_stages(
        self,
        x: Tensor,
        index: Tensor,
        weights: Tensor,
        updates: Sequence[Update],
        projections: Sequence[GroupedLinear | None],
        places: Tensor,
    ) -> Tensor:
        """With PyTorch between the projections: for gradients, adapters, and whatever a kernel has no place for."""
        present, recipe = (index >= 0) & (index < self.num_experts), self.recipe
        experts, factors = index.where(present, -1).flatten(), weights.where(present, 0)[..., None]

        def project(names: tuple[str, ...], rows: Tensor) -> Sequence[Tensor]:
            grouped = projections[self.sides.index(names)]
            products = (
                grouped(rows, places.where(present, -1).flatten())
                if grouped
                else self._one_by_one(names, rows, experts)
            )
            for update in updates:
                if update.names == names:
                    products = [y + term for y, term in zip(products, update.terms(rows, experts), strict=True)]
            return products

        rows = (x[:, None] * factors).to(x.dtype) if recipe.weighs_inputs else x[:, None].expand(*index.shape, -1)
        (y,) = project(
            DOWN, expert_ops.gated(recipe.gate, project(self.sides[0], rows.flatten(0, 1)), self._is_invariant)
        )
        y = torch.unflatten(recipe.finish(y, experts.clamp(min=0)) if recipe.finish else y, 0, index.shape)
        terms = y if recipe.weighs_inputs else y * factors.to(torch.promote_types(y.dtype, torch.float32))
        return expert_ops.added_up(terms, self._is_invariant).to(x.dtype)

    @torch.compiler.disable
    def _one_by_one(self, names: tuple[str, ...], rows: Tensor, experts: Tensor) -> list[Tensor]:
        """Sorts the rows by expert, so that each runs once, and the host waits once for the counts."""
        if rows.is_cuda:
            self._report(names)
        parts, (ordered, order) = self._parts(names), experts.sort(stable=True)
        absent, *chunks = rows[order].split((ordered + 1).bincount(minlength=1).tolist())
        # Made from the rows, so that a backward pass comes this way even where no expert was chosen.
        zeros = [absent[:, :0].sum(1, keepdim=True).expand(-1, layer.out_features) for layer in parts[0]]
        products = [[layer(x) for layer in own] for own, x in zip(parts, chunks, strict=False) if len(x)]
        return [torch.cat(column)[order.argsort()] for column in zip(zeros, *products, strict=True)]

    def _report(self, names: tuple[str, ...]) -> None:
        cause = self._obstacles.get(names, "a bias is trained")
        cause = "their offloaded layers are not all alike" if self._is_offloaded else cause
        calibrates = all(isinstance(one, nn.Linear) for one in self.layers().values())
        if not calibrates and cause not in self._reported:
            self._reported.add(cause)
            warnings.warn(
                f"qlinear: some experts run one at a time, which is many times slower, because {cause}. The grouped "
                "kernels need each projection frozen, and quantized in the same way in all of a block's experts",
                stacklevel=1,
            )

    def _usable(self, names: tuple[str, ...]) -> GroupedLinear | None:
        """Only its own layer passes a gradient to a bias."""
        grouped = self._grouped.get(names)
        if grouped is None or grouped.bias is None or not torch.is_grad_enabled():
            return grouped
        return None if any(layer.bias is not None and layer.bias.requires_grad for layer in grouped.layers) else grouped

    def _parts(self, names: tuple[str, ...]) -> list[list[Any]]:
        experts: Any = self._modules
        return [[experts[expert]._modules[name] for name in names] for expert in self.expert_names]

    def _let_go(self) -> None:
        """At once, which frees the memory of layers that move away, and fails a compiled graph's guards."""
        vars(self).update(_grouped={}, _is_stale=True)

    @torch.compiler.assume_constant_result  # so that it runs while tracing
    def _follow_changes(self) -> None:
        if self._is_stale or any(grouped.has_moved() for grouped in self._grouped.values()):
            self.regroup()

    def _check(self, x: Tensor, index: Tensor, weights: Tensor) -> None:
        if (
            x.dtype not in INPUT_DTYPES
            or index.dtype not in (torch.int32, torch.int64)
            or not weights.is_floating_point()
        ):
            found = f"{x.dtype}, {index.dtype} and {weights.dtype}"
            raise TypeError(f"the input and the weights must be floats, and the index int32 or int64, not {found}")
        grouped = self._grouped.get(self.sides[0])
        hidden, device = (grouped.packed.layout.k, grouped.packed.codes.device) if grouped else (x.shape[-1], x.device)
        if (x.ndim, index.ndim) != (2, 2) or x.shape != (index.shape[0], hidden) or weights.shape != index.shape:
            found = f"{list(x.shape)}, {list(index.shape)} and {list(weights.shape)}"
            raise ValueError(f"the input must be [tokens, {hidden}], and the others [tokens, top_k], not {found}")
        if index.shape[1] == 0:
            raise ValueError("top_k must be at least 1; an index of -1 chooses no expert")
        if not x.device == index.device == weights.device == device:
            raise ValueError(f"the experts are on {device}; move the input, the index and the weights there")
        if forward_ad._current_level >= 0:  # the op would drop the tangent, which then reads as zero
            raise NotImplementedError("QuantExperts has no forward-mode derivative, as jvp needs; use backward()")

    def _apply(self, fn: Any, recurse: bool = True) -> "QuantExperts":
        super()._apply(fn, recurse)
        self.regroup()
        return self

    def _load_from_state_dict(self, *arguments: Any) -> None:  # type: ignore[override]
        super()._load_from_state_dict(*arguments)
        self._is_stale = True  # the layers load next, and a gate and an up projection may no longer agree

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name.isdecimal():  # a whole expert
            self._let_go()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_grouped": {}}  # type: ignore[no-any-return]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.regroup()
