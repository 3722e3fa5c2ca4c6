"""Writes down the ops that some code runs on fake tensors, whose sizes may be symbols."""

import contextlib
import operator
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, DimDynamic, ShapeEnv
from torch.fx.node import map_aggregate
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._sympy.printers import PythonPrinter

aten = torch.ops.aten
CASTS = (aten.to.dtype, aten.to.device, aten.to.dtype_layout, aten.to.other, aten.type_as.default)
PUTS = (aten.index_put.default, aten.index_put_.default)  # which count a mask's elements on the host
READS_VALUES = "its code reads a tensor's values on the host"
SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)

active: ContextVar["Recorder"] = ContextVar("active")


class UnrecordableError(Exception):
    """A record would not do what the code does. The message says why."""


class Recorder(TorchDispatchMode):
    """The graph takes the values of its symbolic expressions, and then its inputs. Its attributes are `constants`.

    Each node keeps its fake result as meta["value"].
    """

    def __init__(self, sizes: Mapping[str, int]) -> None:
        """Sizes of 0 and 1 are taken as they are, and the others as examples."""
        super().__init__()
        self._shapes = ShapeEnv(duck_shape=False)
        self._fakes = FakeTensorMode(shape_env=self._shapes, allow_non_fake_inputs=True)
        self.sizes: dict[str, Any] = {name: self._symbol(name, size) for name, size in sizes.items()}
        self.graph = fx.Graph()
        self.constants: dict[str, Any] = {}
        self.written: set[int] = set()  # storages that an op changes in place
        self._expression_values = self.graph.placeholder("sizes")
        self._expressions: dict[Any, fx.Node] = {}
        self._nodes: dict[int, tuple[Any, fx.Node]] = {}
        self._is_paused = False

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        # Below autograd, ops such as `to` and `reshape` arrive whole. A foreign kernel must get no fake address.
        safely = torch._functorch.config.patch(fake_tensor_allow_unsafe_data_ptr_access=False)
        token = active.set(self)
        try:
            with safely, torch._C._AutoDispatchBelowAutograd(), self._fakes, self:
                yield
        finally:
            active.reset(token)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        was_paused, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = was_paused

    def fake(self, like: Tensor, shape: Any = None) -> Tensor:
        """It is no node's value yet, so an op that takes it ends the recording."""
        with self.paused():
            return torch.empty(like.shape if shape is None else shape, dtype=like.dtype, device=like.device)

    def input(self, value: Any) -> Any:
        self._bind(value, self.graph.placeholder(f"input_{len(self._nodes)}"))
        return value

    def call(self, target: Callable[..., Any], arguments: tuple[Any, ...], result: Any, **keywords: Any) -> Any:
        """Records a call that is not looked into, and returns its `result`."""
        arguments, keywords = self.nodes_of((arguments, keywords))
        if isinstance(target, nn.Module):
            node = self.graph.call_module(self.name_for(target), arguments, keywords)
        else:
            node = self.graph.call_function(target, arguments, keywords)
        self._bind(result, node)
        return result

    def write(self, target: Callable[..., Any], arguments: tuple[Any, ...], result: Any) -> Any:
        """The same for a call that changes the cache, and so must run even if nothing reads its result."""
        node = self.graph.call_function(target, self.nodes_of(arguments))
        node.meta["writes"] = True
        self._bind(result, node)
        return result

    def nodes_of(self, values: Any) -> Any:
        return map_aggregate(values, self._node_of)

    def name_for(self, constant: Any) -> str:
        self.constants[name := f"constant_{id(constant)}"] = constant
        return name

    def is_stable(self, node: fx.Node) -> bool:
        """Whether its value is the same wherever in the graph it is read."""
        value = node.meta.get("value")
        return not isinstance(value, Tensor) or storage_of(value) not in self.written

    def size_functions(self) -> tuple[Callable[..., bool], Callable[..., Any]]:
        """From the values of `sizes`, in order: whether the code would do the same, and the graph's first argument."""
        sizes, keys = list(self.sizes.values()), [f"t{i}" for i in range(len(self.sizes))]
        symbols = [key if type(size) is int else str(size.node._expr) for key, size in zip(keys, sizes, strict=True)]
        guards = self._shapes.produce_guards_expression(sizes) or "True"
        expressions = ", ".join(map(PythonPrinter().doprint, self._expressions))
        holds = eval(f"lambda L: {guards}", dict(SYMPY_INTERP))
        values = eval(f"lambda {', '.join(symbols)}: [{expressions}]", dict(SYMPY_INTERP))
        return lambda *given: holds(dict(zip(keys, given, strict=True))), values

    def drop_dead_nodes(self) -> None:
        def has_effect(node: fx.Node) -> bool:
            writes = node.meta.get("writes") or (hasattr(node.target, "_schema") and node.target._schema.is_mutable)
            return node.op in ("placeholder", "output") or bool(writes)

        self.graph.eliminate_dead_code(has_effect)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._is_paused or op.namespace == "prim" or op.__name__.startswith(("sym_", "is_contiguous")):
            return op(*args, **kwargs)
        if torch.Tag.data_dependent_output in op.tags or op in (aten.item.default, aten.is_nonzero.default):
            raise UnrecordableError(READS_VALUES)
        if op in PUTS and any(one is not None and one.dtype is torch.bool for one in args[1]) and args[2].ndim:
            raise UnrecordableError(READS_VALUES)
        if op is aten.lift_fresh.default:  # a literal, which each run may change
            op = aten.clone.default
        if torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu"):
            raise UnrecordableError("its code turns autocast on")
        fake_args, fake_kwargs = map_aggregate((args, kwargs), self._as_fake)
        result = self._result(op, fake_args, fake_kwargs)
        if self._shapes.pending_fresh_unbacked_symbols:
            raise UnrecordableError(READS_VALUES)
        for place, argument in enumerate(op._schema.arguments if op._schema.is_mutable else ()):
            if argument.alias_info and argument.alias_info.is_write:
                target = fake_args[place] if place < len(args) else fake_kwargs.get(argument.name)
                targets = target if isinstance(target, list | tuple) else [target]
                self.written.update(storage_of(one) for one in targets if one is not None)
        if _does_nothing(op, fake_args, result):
            return args[0]
        self.call(op, args, result, **kwargs)
        return args[0] if op._schema.is_mutable and fake_args and result is fake_args[0] else result

    def _result(self, op: Any, args: Any, kwargs: Any) -> Any:
        if op is aten.scaled_dot_product_attention.default:  # whose own would pick a kernel by the example sizes
            return self.fake(args[0], (*args[0].shape[:-1], args[2].shape[-1]))
        if op is aten._grouped_mm.default and (args[0].ndim, args[1].ndim) == (2, 3):  # whose own takes fewer types
            return self.fake(args[0], (args[0].shape[0], args[1].shape[-1]))
        with enable_python_dispatcher():  # under which every op takes symbols
            return op(*args, **kwargs)

    def _symbol(self, name: str, size: int) -> Any:
        if size < 2:
            return size
        source = ConstantSource(name)
        symbol = self._shapes.create_symbol(size, source, DimDynamic.DYNAMIC)
        return self._shapes.create_symintnode(symbol, hint=size, source=source)

    def _as_fake(self, value: Any) -> Any:
        if isinstance(value, Tensor) and not isinstance(value, FakeTensor):
            return self._node_of(value).meta["value"]
        return value

    def _bind(self, value: Any, node: fx.Node) -> None:
        node.meta["value"] = value
        if isinstance(value, list | tuple):
            for index, part in enumerate(value):
                self._bind(part, self.graph.call_function(operator.getitem, (node, index)))
        elif value is not None and not isinstance(value, (bool, int, float, *SYMBOLS)):
            self._nodes[id(value)] = value, node

    def _node_of(self, value: Any) -> Any:
        if isinstance(value, SYMBOLS):
            if (expression := value.node._expr) not in self._expressions:
                node = self.graph.call_function(operator.getitem, (self._expression_values, len(self._expressions)))
                node.meta["size"], self._expressions[expression] = value, node
            return self._expressions[expression]
        if id(value) in self._nodes:
            return self._nodes[id(value)][1]
        if not isinstance(value, Tensor):
            return value
        if isinstance(value, FakeTensor) or type(value) not in (Tensor, nn.Parameter):
            raise UnrecordableError(f"its code computes with a tensor of {list(value.shape)} that may change unseen")
        node = self.graph.get_attr(self.name_for(value))
        with self.paused():
            fake = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=value.device)
        node.meta["value"], self._nodes[id(value)] = fake, (value, node)
        return node


def storage_of(fake: Tensor) -> int:
    return fake.untyped_storage()._cdata  # type: ignore[no-any-return]


def _does_nothing(op: Any, args: Any, result: Any) -> bool:
    if op is aten.dropout.default:
        return not (args[1] and args[2])
    return op in CASTS and result.dtype == args[0].dtype and storage_of(result) == storage_of(args[0])
