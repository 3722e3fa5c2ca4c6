"""Finds the layers whose weight a model writes to in its forward pass, by reading its code.

The code is followed on the model's real modules, through every branch. Each expression evaluates to a list of what it
may be: modules, weights, functions, constants, and tuples of such lists for collections. All else is left out.
"""

import ast
import contextlib
import dis
import functools
import inspect
import itertools
import re
import tokenize
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn

Values = list[Any]
Scope = dict[str, Values]

# Attributes and methods whose result may share a tensor's memory.
VIEWS = re.compile(
    "data|detach|m?T|t|transpose|permute|view(_as)?|reshape|(un)?flatten|(un)?squeeze|narrow|select|diagonal|chunk|"
    "split|unbind|contiguous|to|type_as|float|half|bfloat16"
)
KEEP_THE_VALUES = ("requires_grad_", "share_memory_")
CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


@dataclass(frozen=True)
class Weight:
    layer: nn.Module


def written_layers(model: nn.Module) -> set[str]:
    """The names of the submodules whose `weight` a forward pass may write to. The model may be on the meta device."""
    written: set[nn.Module] = set()
    groups: dict[Any, list[nn.Module]] = defaultdict(list)
    _group(model, groups)
    for first, *others in groups.values():
        reader = Reader()
        reader.call(reader.attribute(first, "forward"), [], {})
        written |= reader.written
        if reader.written:
            names = [name for name, module in first.named_modules() if module in reader.written]
            written |= {other.get_submodule(name) for other in others for name in names}
    written = {one for one in written if hasattr(one, "weight")}
    return {name for name, one in model.named_modules(remove_duplicate=False) if one in written} if written else set()


def _group(module: nn.Module, groups: dict[Any, list[nn.Module]]) -> int:
    """Files it and all within it with the modules of the same class and children, and returns its group's id."""
    key: Any = type(module)
    if children := module._modules:
        key = key, *children, *[child is not None and _group(child, groups) for child in children.values()]
    group = groups[key]
    group.append(module)
    return id(group)


class Reader:
    def __init__(self) -> None:
        self.written: set[nn.Module] = set()
        self._open: set[Any] = set()  # so that a recursion ends once it finds no other modules

    def write(self, targets: Values) -> None:
        self.written |= {one.layer for one in targets + _elements(targets) if isinstance(one, Weight)}

    def call(self, callees: Values, arguments: list[Values], keywords: Scope) -> Values:
        """Follows the calls that are handed a module or a weight, and returns their results."""
        results = []
        for callee in callees:
            if isinstance(callee, nn.Module):  # whose forward is read anyway, but not with these arguments
                if _has_layers([*arguments, *keywords.values()]):
                    results += self.call(self.attribute(callee, "forward"), arguments, keywords)
            elif isinstance(callee, MethodType):
                results += self.call([inspect.unwrap(callee.__func__)], [[callee.__self__], *arguments], keywords)
            elif isinstance(callee, FunctionType):
                function = inspect.unwrap(callee)
                if _has_layers([*arguments, *keywords.values()]) and _is_readable(function):
                    results += self._run(function.__code__, _outer_scope(function), arguments, keywords)
            elif isinstance(callee, functools.partial):  # a local function
                results += callee(arguments, keywords)
            elif isinstance(callee, Weight | tuple):  # as from `detach` or `children`
                results.append(callee)
        return results

    def attribute(self, owner: Any, name: str) -> Values:
        if isinstance(owner, Weight):
            return [owner] if VIEWS.fullmatch(name) else []
        if isinstance(owner, ModuleType | type):
            return _known(inspect.getattr_static(owner, name, None))
        if not isinstance(owner, nn.Module):
            return []
        if name == "weight":
            return [Weight(owner)]
        if name in owner._modules:
            return _known(owner._modules[name])
        if (parts := _parts(owner, name.removeprefix("named_"))) is not None:
            return [([([], parts)] if name.startswith("named_") or name == "items" else parts,)]
        member = inspect.getattr_static(type(owner), name, None)
        if isinstance(member, property):
            return self.call([member.fget], [[owner]], {})
        if isinstance(member, FunctionType | classmethod):
            return [member.__get__(owner)]
        return _known(vars(owner).get(name, member))

    def _run(self, code: Any, scope: Scope, arguments: list[Values], keywords: Scope) -> Values:
        """`code` is a function's, or the tree of a local one."""
        visit = code, frozenset(one for values in arguments for one in values if isinstance(one, nn.Module))
        if visit in self._open:
            return []
        self._open.add(visit)
        scope = scope | {"return": []}
        if (tree := _parse(code, code.co_filename) if isinstance(code, CodeType) else code) is None:
            self._skim(code, scope | _bound(code.co_varnames[: code.co_argcount], arguments) | keywords, arguments)
        else:
            scope |= _bound([one.arg for one in (*tree.args.posonlyargs, *tree.args.args)], arguments) | keywords
            scope["super"] = arguments[0] if arguments else []
            self._block(tree.body if isinstance(tree.body, list) else [ast.Return(tree.body)], scope)
        self._open.remove(visit)
        return scope["return"]

    def _block(self, nodes: Iterable[ast.AST], scope: Scope) -> None:
        for node in nodes:
            self._value(node, scope)

    def _branches(self, scope: Scope, *branches: tuple[list[ast.stmt], Scope]) -> None:
        """Each is statements, and what is known within them. Afterwards a name may be what any left in it."""
        ends = [scope | known for _, known in branches]
        for (nodes, _), end in zip(branches, ends, strict=True):
            self._block(nodes, end)
        for name in set().union(*ends):
            scope[name] = list({id(one): one for end in ends for one in end.get(name, [])}.values())

    def _value(self, node: Any, scope: Scope) -> Values:
        match node:
            case ast.Name(name):
                return scope.get(name, [])
            case ast.Constant(constant):
                return _known(constant)
            case ast.UnaryOp(ast.USub(), ast.Constant(int(number))):
                return [-number]
            case ast.Attribute(owner, name) if _is_super(owner):
                return _inherited(scope["super"], scope.get("__class__", []), name)
            case ast.Attribute(owner, name):
                return [found for one in self._value(owner, scope) for found in self.attribute(one, name)]
            case ast.Subscript(owner, index):
                owners, keys = self._value(owner, scope), self._value(index, scope)
                return owners if isinstance(index, ast.Slice) else _elements(owners, keys)
            case ast.Tuple(items) | ast.List(items):
                return [tuple(self._value(item, scope) for item in items)]
            case ast.ListComp(item, loops) | ast.GeneratorExp(item, loops):
                scope = dict(scope)
                for loop in loops:
                    self._assign(loop.target, _elements(self._value(loop.iter, scope)), scope)
                    for test in loop.ifs:
                        scope |= self._narrowed(test, scope)
                return [(self._value(item, scope),)]
            case ast.IfExp(test, first, second):
                self._value(test, scope)
                return self._value(first, scope) + self._value(second, scope)
            case ast.Call():
                return self._call(node, scope)
            case ast.Lambda():
                return [functools.partial(self._run, node, dict(scope))]
            case ast.FunctionDef(name):
                scope[name] = [functools.partial(self._run, node, dict(scope))]
            case ast.Assign(targets, value):
                values = self._value(value, scope)
                for target in targets:
                    self._assign(target, values, scope)
            case ast.AnnAssign(target, _, value) | ast.NamedExpr(target, value) if value:
                self._assign(target, values := self._value(value, scope), scope)
                return values
            case ast.AugAssign(target, _, value):
                self._value(value, scope)
                self.write([one for one in self._value(target, scope) if isinstance(one, Weight)])
            case ast.Return(value) if value:
                scope["return"] = scope["return"] + self._value(value, scope)
            case ast.If(test, body, orelse) | ast.While(test, body, orelse):
                self._branches(scope, (body, self._narrowed(test, scope)), (orelse, {}))
            case ast.For(target, items, body, orelse):
                self._assign(target, _elements(self._value(items, scope)), scope)
                self._branches(scope, (body, {}), (orelse, {}))
            case _:
                self._block(ast.iter_child_nodes(node), scope)
        return []

    def _narrowed(self, test: ast.expr, scope: Scope) -> Scope:
        """What holds where the test passes, so that a loop over all modules that picks a class takes only that."""
        match test:
            case ast.BoolOp(ast.And(), tests):
                return {name: values for one in tests for name, values in self._narrowed(one, scope).items()}
            case ast.Call(ast.Name("isinstance"), [ast.Name(name), kinds]):
                found = self._value(kinds, scope)
                classes = tuple(one for one in found + _elements(found) if isinstance(one, type))
                if classes and all(issubclass(one, nn.Module) for one in classes):
                    return {name: [one for one in scope.get(name, []) if isinstance(one, classes)]}
        self._value(test, scope)
        return {}

    def _assign(self, target: ast.expr, values: Values, scope: Scope) -> None:
        match target:
            case ast.Name(name):
                scope[name] = values
            case ast.Tuple(items) | ast.List(items):
                rows = [one for one in values if isinstance(one, tuple) and len(one) == len(items)]
                for index, item in enumerate(items):
                    self._assign(item, _elements(rows, [index]) if rows else _elements(values), scope)
            case ast.Attribute(_, "weight" | "data"):
                self.write(self._value(target, scope))
            case ast.Subscript(owner):
                self.write([one for one in self._value(owner, scope) if isinstance(one, Weight)])

    def _call(self, node: ast.Call, scope: Scope) -> Values:
        name = getattr(node.func, "attr", getattr(node.func, "id", ""))
        arguments = [self._value(argument, scope) for argument in node.args]
        keywords = {one.arg or "": self._value(one.value, scope) for one in node.keywords}
        first, second = [*arguments, [], []][:2]
        if isinstance(node.func, ast.Attribute) and not _is_super(node.func.value):
            owners = self._value(node.func.value, scope)
            callees = [found for one in owners for found in self.attribute(one, name)]
        else:
            owners, callees = [], self._value(node.func, scope)

        self.write(keywords.get("out", []))
        if _is_in_place(name):
            is_function = any(isinstance(one, ModuleType) for one in owners) or isinstance(node.func, ast.Name)
            self.write(first + keywords.get("tensor", []) if is_function else owners)
        match name:
            case "getattr" | "setattr":
                found = [part for one in first for key in second for part in self.attribute(one, str(key))]
                self.write(found if name == "setattr" else [])
                return found
            case "enumerate" | "zip":
                return [([tuple(map(_elements, [[], first] if name == "enumerate" else arguments))],)]
            case "list" | "tuple" | "reversed":
                return first
            case "apply":
                self.call(first, [[part for one in owners for part in _parts(one, "modules") or []]], {})
        return self.call(callees, arguments, keywords)

    def _skim(self, code: CodeType, scope: Scope, arguments: list[Values]) -> None:
        """Without source, only names tell: a function that writes anything in place writes each weight it names."""
        reached = {id(one): one for values in scope.values() for one in values}
        for name in code.co_names * 2:  # which are in the order of their first use, not of each path
            for one in [*reached.values(), *_elements([*reached.values()])]:
                reached |= {id(found): found for found in (one, *self.attribute(one, name))}
        layers = [one for one in reached.values() if isinstance(one, nn.Module)]
        self.call([one for one in reached.values() if isinstance(one, MethodType)], [], {})
        wrapped = [one for name in code.co_freevars for one in scope.get(name, []) if isinstance(one, FunctionType)]
        self.call(wrapped, arguments, {})

        steps = list(dis.get_instructions(code))
        if steps[-1].opname == "RETURN_VALUE" and steps[-2].opname == "LOAD_ATTR":  # as a getter does
            scope["return"] += [found for one in layers for found in self.attribute(one, steps[-2].argval)]
        has_out = any(isinstance(keywords, tuple) and "out" in keywords for keywords in code.co_consts)
        for before, step in itertools.pairwise(steps) if has_out or any(map(_writes_in_place, steps)) else ():
            if step.argval == "weight":
                if before.opname == "LOAD_ATTR":
                    owners = [found for one in layers for found in self.attribute(one, before.argval)]
                else:  # an argument, or else a local that may be any of them
                    owners = scope.get(before.argval, layers)
                self.written |= {one for one in owners if isinstance(one, nn.Module)}


def _bound(names: Iterable[str], arguments: list[Values]) -> Scope:
    return dict(zip(names, itertools.chain(arguments, itertools.repeat([])), strict=False))


def _is_super(node: ast.expr) -> bool:
    return isinstance(node, ast.Call) and getattr(node.func, "id", "") == "super"


def _is_in_place(name: str) -> bool:
    return name.endswith("_") and not name.endswith("__") and name not in KEEP_THE_VALUES


def _writes_in_place(step: dis.Instruction) -> bool:
    if step.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL"):
        return _is_in_place(step.argval)
    if step.opname == "STORE_ATTR":
        return step.argval in ("weight", "data")
    return step.opname in ("STORE_SUBSCR", "STORE_SLICE")


def _parts(module: Any, method: str) -> Values | None:
    """What a module's method of this name iterates over, if it is such a method."""
    if not isinstance(module, nn.Module):
        return None
    if method == "children" or (method in ("values", "items") and isinstance(module, nn.ModuleDict)):
        return list(module.children())
    if method == "modules":
        return list(module.modules())
    if method == "parameters":
        return [Weight(one) for one in module.modules() if "weight" in one._parameters]
    return None


def _elements(collections: Values, keys: Iterable[Any] = ()) -> Values:
    """Those at one of `keys`, or all if none is known."""
    found = []
    for one in collections:
        if isinstance(one, Weight):
            found.append(one)
        elif isinstance(one, (tuple, *CONTAINERS)):
            items = one if isinstance(one, tuple) else [[child] for child in one._modules.values()]
            labels = list(one) if isinstance(one, nn.ModuleDict) else range(-len(items), len(items))
            chosen = [items[labels.index(key) % len(items)] for key in keys if key in labels]
            found += itertools.chain(*chosen or items)
    return found


def _known(value: Any) -> Values:
    if isinstance(value, list | tuple) and value and isinstance(value[0], nn.Module | type):
        return [tuple(map(_known, value))]
    value = value.__func__ if isinstance(value, staticmethod) else value
    return [value] if isinstance(value, nn.Module | FunctionType | ModuleType | type | str | int) else []


def _has_layers(arguments: Iterable[Values]) -> bool:
    return any(
        isinstance(one, nn.Module | Weight) or (isinstance(one, tuple) and _has_layers(one))
        for values in arguments
        for one in values
    )


def _inherited(instances: Values, classes: Values, name: str) -> Values:
    """The methods that `super().name` may be."""
    pairs = [(cls, one) for cls in classes for one in instances if isinstance(one, cls)]
    members = [(getattr(super(cls, type(one)), name, None), one) for cls, one in pairs]
    return [MethodType(member, one) for member, one in members if isinstance(member, FunctionType)]


def _is_readable(function: Any) -> bool:
    """torch's own code writes only where a name that ends in an underscore says so."""
    return isinstance(function, FunctionType) and not (function.__module__ or "").startswith("torch.")


def _outer_scope(function: FunctionType) -> Scope:
    outer = function.__globals__
    scope = {name: _known(outer[name]) for name in _names(function.__code__) if name in outer}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # an empty cell
            scope[name] = _known(cell.cell_contents)
    return scope


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(one) for one in code.co_consts if isinstance(one, CodeType)))


@functools.lru_cache(maxsize=4096)
def _parse(code: CodeType, file: str) -> ast.FunctionDef | None:
    """`file` is for the cache, since code from different files can be equal."""
    try:
        source = inspect.getsource(code)
        tree = ast.parse(f"if True:\n{source}" if source[:1].isspace() else source)
    except (OSError, SyntaxError, tokenize.TokenError):
        return None
    return next((one for one in ast.walk(tree) if isinstance(one, ast.FunctionDef) and one.name == code.co_name), None)
