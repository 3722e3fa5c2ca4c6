"""Finds in a record what qlinear has a kernel for. Each pattern is exact algebra, whichever code wrote it."""

import operator
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from qlinear.acceleration.recorder import CASTS, Recorder, storage_of
from qlinear.kernels import decoder

aten = torch.ops.aten
ADD, MUL = aten.add.Tensor, aten.mul.Tensor


def fuse(recorder: Recorder) -> None:
    """Later patterns build on earlier ones, and count a node's users, so each leaves no dead node behind."""
    rewriter = Rewriter(recorder)
    recorder.drop_dead_nodes()
    first = rewriter.identity, rewriter.norm, rewriter.gate, rewriter.rotation, rewriter.partial_rotation
    for pattern in (*first, rewriter.residual, rewriter.cache_write, rewriter.view):
        rewriter.apply(pattern)
    rewriter.early_reads()


def attention_kind(graph: fx.Graph) -> str:
    """What keeps a token from seeing later ones: "order" alone, a "mask", or in some layer "nothing"."""
    attentions = [node for node in graph.nodes if is_call(node, aten.scaled_dot_product_attention.default)]
    unmasked = [node for node in attentions if node.args[3:4] in ((), (None,))]
    if not all(node.args[5:] == (True,) for node in unmasked):
        return "nothing"
    updates = sum(bool(node.meta.get("writes")) for node in graph.nodes)
    return "order" if len(unmasked) == len(attentions) >= updates else "mask"


def is_call(node: Any, *targets: Any) -> bool:
    return isinstance(node, fx.Node) and node.op == "call_function" and node.target in targets


def value_of(node: fx.Node) -> Any:
    return node.meta["value"]


class Rewriter:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._graph = recorder, recorder.graph

    def apply(self, pattern: Callable[[fx.Node], None]) -> None:
        for node in self._graph.nodes:
            if node.op == "call_function" and node.users:
                pattern(node)
        self._recorder.drop_dead_nodes()

    def identity(self, node: fx.Node) -> None:
        """A view of the whole, or the x * 1.0 that most rotary embeddings have."""
        x, factor = self._operands(node, MUL)
        is_whole = node.target is aten.slice.Tensor and node.args[2:] == (0, sys.maxsize) and not node.kwargs
        if is_whole or node.target in (aten.alias.default, aten.detach.default):
            node.replace_all_uses_with(node.args[0])  # type: ignore[arg-type]
        elif (
            type(factor) is float and factor == 1 and value_of(x).is_floating_point() and self._recorder.is_stable(node)
        ):
            node.replace_all_uses_with(x)

    def norm(self, node: fx.Node) -> None:
        """x * rsqrt(mean(x^2) + epsilon), and then perhaps a weight, with casts anywhere between."""
        wide, root = self._operands(node, MUL)
        shifted, exponent = self._operands(root, aten.pow.Tensor_Scalar)
        if exponent != -0.5:
            shifted, _ = self._operands(root, aten.rsqrt.default)
        mean, epsilon = self._operands(shifted, ADD)
        if type(epsilon) is not float or not is_call(mean, aten.mean.dim) or mean.kwargs:
            return
        squared, power = self._operands(mean.args[0], aten.pow.Tensor_Scalar)
        x = self._before_widening(wide)
        if power != 2 or self._before_widening(squared) is not x or mean.args[1:] != ([-1], True):
            return

        last, offset = node, 1.0
        weight: fx.Node | None = None
        found: tuple[Any, ...] = ()
        while True:
            if value_of(last).dtype == value_of(x).dtype:
                found = last, weight, offset
            if len(last.users) != 1 or not self._recorder.is_stable(last):
                break
            (user,) = last.users
            others = [one for one in self._operands(user, MUL) if one is not last]
            if weight is None and len(others) == 1 and (factor := self._weight(others[0], value_of(x))):
                weight, offset = factor
            elif not self._is_cast(user, of=last) or value_of(user).dtype not in (torch.float32, value_of(x).dtype):
                break
            last = user
        if found and decoder.takes(value_of(x), decoder.MOST_NORM_COLUMNS):
            self._replace(found[0], decoder.norm, x, *found[1:], epsilon)

    def residual(self, node: fx.Node) -> None:
        total = node.args[0] if is_call(node, decoder.norm) else None
        terms = self._operands(total, ADD)
        if isinstance(total, fx.Node) and self._are_alike(total, *terms):
            weight = node.args[1]
            if isinstance(weight, fx.Node) and weight > total:
                total.prepend(weight)
            with self._graph.inserting_before(total):
                both = self._graph.call_function(decoder.add_and_norm, (*terms, *node.args[1:]))
            for index, part in enumerate((total, node)):
                self._replace(part, operator.getitem, both, index)

    def gate(self, node: fx.Node) -> None:
        """activation(gates) * ups"""
        operands = self._operands(node, MUL)
        for activated, ups in (operands, operands[::-1]):
            if is_call(activated, aten.silu.default, aten.gelu.default) and len(activated.users) == 1:
                gelu = "gelu_tanh" if activated.kwargs.get("approximate") == "tanh" else "gelu"
                name, gates = "silu" if activated.target is aten.silu.default else gelu, activated.args[0]
                if self._are_alike(node, gates, ups):
                    return self._replace(node, decoder.gate, gates, ups, name)

    def rotation(self, node: fx.Node) -> None:
        """x * cos + cat(-second half of x, first half) * sin"""
        straight, turned = self._operands(node, ADD)
        (x, cos), (halves, sin) = self._operands(straight, MUL), self._operands(turned, MUL)
        negated, low = self._joined(halves)
        if not (isinstance(x, fx.Node) and self._are_alike(node, x)) or value_of(x).shape[-1] % (2 * decoder.PIECE):
            return
        width, high = value_of(x).shape[-1], self._operands(negated, aten.neg.default)[0]
        is_halved = self._columns(low) == (x, 0, width // 2) and self._columns(high) == (x, width // 2, width)
        if is_halved and all(_has_rows_like(one, x) for one in (cos, sin)):
            self._replace(node, decoder.rotate, x, cos, sin)

    def partial_rotation(self, node: fx.Node) -> None:
        rotated, rest = self._joined(node)
        if is_call(rotated, decoder.rotate) and len(rotated.users) == 1:
            x, start, width = self._columns(rest)
            first = rotated.args[0]
            starts_it = self._columns(first) == (x, 0, start) or (first is x and start == width)
            if x is not None and starts_it and self._are_alike(node, x) and width == value_of(x).shape[-1]:
                self._replace(node, decoder.rotate, x, *rotated.args[1:])

    def cache_write(self, node: fx.Node) -> None:
        """Attention takes over the stores before it, and then the rotations before those."""
        if not is_call(node, decoder.attend):
            return
        queries, keys, values, *rest = arguments = node.args
        stores: Any = arguments[1:3]
        if keys is values or not all(is_call(one, decoder.store) and min(one.users) is node for one in stores):
            return
        (old_keys, new_keys, slot), (old_values, new_values, other_slot) = (one.args for one in stores)
        if slot is not other_slot or not all(map(self._recorder.is_stable, (new_keys, new_values))):
            return
        parts: Any = queries, new_keys
        rotation = None
        if all(is_call(one, decoder.rotate) and self._recorder.is_stable(one) for one in parts):
            (plain_queries, *angles), (plain_keys, *key_angles) = (one.args for one in parts)
            if angles == key_angles and all(value_of(one).shape[-3:-1] == (1, 1) for one in angles):
                queries, new_keys, rotation = plain_queries, plain_keys, tuple(angles)
        for one in stores:
            one.replace_all_uses_with(one.args[0])
            node.meta["writes"] = one.meta.pop("writes")
        node.args = queries, old_keys, old_values, *rest, (new_keys, new_values, slot), rotation

    def early_reads(self) -> None:
        """Marks each attention whose inputs, but for the new token's, are older than the attention before it."""
        made_before: set[int] = set()
        made_since: set[int] = set()
        for node in self._graph.nodes:
            if is_call(node, decoder.attend):
                if len(node.args) > 7:  # it stores the new token itself
                    (*_, slot), rotation = node.args[7:]
                    read = (*node.args[1:4], slot, *(rotation or ()))
                    if all(storage_of(value_of(one)) in made_before and self._recorder.is_stable(one) for one in read):
                        node.kwargs = {"is_early": True}
                made_before |= made_since
            if isinstance(value := node.meta.get("value"), torch.Tensor):
                made_since.add(storage_of(value))

    def view(self, node: fx.Node) -> None:
        """A fused step's result may have other strides than those that allowed the view."""
        if node.target is aten.view.default and self._recorder.is_stable(node):
            node.target = aten.reshape.default

    def _replace(self, node: fx.Node, target: Callable[..., Any], *arguments: Any) -> None:
        node.target, node.args, node.kwargs = target, arguments, {}

    def _operands(self, node: Any, op: Any) -> tuple[Any, Any]:
        """Of a call of `op` that has no options, and whose operands nothing changes. Otherwise, two None."""
        if not is_call(node, op) or node.kwargs or not all(map(self._recorder.is_stable, node.all_input_nodes)):
            return None, None
        return node.args[0], (*node.args, None)[1]

    def _is_cast(self, node: Any, of: Any = None) -> bool:
        if not is_call(node, *CASTS) or not self._recorder.is_stable(source := node.args[0]):
            return False
        return of in (None, source) and value_of(node).device == value_of(source).device

    def _before_widening(self, node: Any) -> Any:
        is_widened = self._is_cast(node) and value_of(node).dtype is torch.float32
        return node.args[0] if is_widened and value_of(node.args[0]).is_floating_point() else node

    def _weight(self, node: Any, x: Any) -> tuple[fx.Node, float] | None:
        """A constant with a number for each column of x, and the number that is added to it."""
        term, offset = self._operands(node, ADD)
        if type(offset) not in (int, float):
            term, offset = (offset, term) if type(term) in (int, float) else (node, 0)
        weight = self._before_widening(term)
        if not isinstance(weight, fx.Node) or weight.op != "get_attr" or not self._recorder.is_stable(weight):
            return None
        own = value_of(weight)
        fits = own.shape == x.shape[-1:] and own.is_contiguous() and own.dtype in (x.dtype, torch.float32)
        return (weight, float(offset)) if fits else None

    def _are_alike(self, result: fx.Node, *operands: Any) -> bool:
        """Whether a step can take these, and they have the result's shape and type."""
        if not all(isinstance(one, fx.Node) and isinstance(one.meta.get("value"), torch.Tensor) for one in operands):
            return False
        kinds = {(str(own.shape), own.dtype, own.device) for own in map(value_of, (result, *operands))}
        return len(kinds) == 1 and all(
            decoder.takes(value_of(one)) and self._recorder.is_stable(one) for one in operands
        )

    def _joined(self, node: Any) -> tuple[Any, Any]:
        """The two tensors that it joins along their columns."""
        parts, dim = self._operands(node, aten.cat.default)
        return tuple(parts) if parts and len(parts) == 2 and dim in (-1, value_of(node).ndim - 1) else (None, None)

    def _columns(self, node: Any) -> tuple[Any, Any, Any]:
        """The tensor of which it is a run of columns, and where that starts and stops."""
        if not is_call(node, aten.slice.Tensor) or node.kwargs or len(node.args) != 4:
            return None, None, None
        x, dim, start, stop = node.args
        width = value_of(x).shape[-1]
        if dim not in (-1, value_of(x).ndim - 1) or not all(type(one) is int for one in (start, stop, width)):
            return None, None, None
        return x, *slice(start, stop).indices(width)[:2]


def _has_rows_like(node: Any, x: fx.Node) -> bool:
    own = node.meta.get("value") if isinstance(node, fx.Node) else None
    return (
        isinstance(own, torch.Tensor)
        and decoder.takes(own)
        and (own.dtype, own.shape[-1])
        == (
            value_of(x).dtype,
            value_of(x).shape[-1],
        )
    )
