"""Shows quantized stacks of experts as the single layers that the readers take."""

import copy
import re
from typing import Any

import torch
from torch import Tensor

from qlinear.checkpoints.files import TensorFiles
from qlinear.formats.tensors import FLOATS, Entry
from qlinear.hf.names import LoadNames
from qlinear.models.stacks import Stacking, slices_of, stacked_parameters, stacking_of

DOWN = re.compile(r"(.*\bexperts)\.down_proj")
# What follows a stack's name, and what a single layer calls that tensor.
SUFFIXES = {"": "weight", "_scale_inv": "weight_scale_inv", "_activation_scale": "activation_scale", "_bias": "bias"}


class UnstackedFiles(TensorFiles):
    def __init__(self, files: TensorFiles) -> None:
        vars(self).update({key: copy.copy(value) for key, value in vars(files).items()})
        self._files = files
        self._parts: dict[str, tuple[str, Tensor]] = {}  # a stack, and a view of an empty one that says where

    def split(self, stored: str, parts: dict[str, Tensor]) -> None:
        dtype = self.entries.pop(stored).dtype
        for name, part in parts.items():
            if name in self.entries:
                raise self._files.error(stored, f"is extra: {name} fills that part of the model already")
            self.entries[name], self._parts[name] = Entry(dtype, tuple(part.shape)), (stored, part)

    def read(self, name: str) -> Tensor:
        if name not in self._parts:
            return self._files.read(name)
        stored, part = self._parts[name]
        return view_like(self._files.read(stored), part).contiguous()

    def error(self, name: str, cause: str) -> Any:
        if name not in self._parts:
            return self._files.error(name, cause)
        return self._files.error(self._parts[name][0], f"holds {name}, which {cause}")


def view_like(stack: Tensor, part: Tensor) -> Tensor:
    """`part` is a view of an empty, contiguous tensor of the stack's shape."""
    stack = stack.contiguous()
    return stack.as_strided(part.shape, part.stride(), stack.storage_offset() + part.storage_offset())


def unstacked(files: TensorFiles, model: Any, names: LoadNames, block_rows: int) -> TensorFiles:
    """`block_rows` is how many rows share a scale, or 1 where the scales' shape says that."""
    result = UnstackedFiles(files)
    for found in filter(None, map(DOWN.fullmatch, files.entries)):
        module = model.get_submodule((names.renamed(found[0]) or "").removesuffix(".down_proj"))
        if files.entries[found[0]].dtype in FLOATS or not stacking_of(module):
            continue
        stacking = _stored_stacking(files, found[1], module)
        for stack in [name for name in stacked_parameters(module) if not name.endswith("_bias")]:
            for suffix, role in SUFFIXES.items():
                if (stored := f"{found[1]}.{stack}{suffix}") in files.entries:
                    parts = _parts(files, stored, stack, role, stacking, block_rows)
                    result.split(stored, {f"{found[1]}.{layer}.{role}": part for layer, part in parts.items()})
    return result


def _stored_stacking(files: TensorFiles, prefix: str, module: Any) -> Stacking:
    """Tools store either [experts, N, K] or its transpose, whichever the model holds."""
    own: Any = stacking_of(module)
    stacks = {f"{prefix}.{name}": one for name, one in stacked_parameters(module).items() if one.ndim == 3}
    shapes = {name: files.entries[name].shape if name in files.entries else None for name in stacks}
    same, turned = (
        all(shapes[name] == (one.mT if turn else one).shape for name, one in stacks.items()) for turn in (False, True)
    )
    if same and turned and own.is_transposed:
        raise files.error(f"{prefix}.down_proj", "is square, so it does not show which side is the input's")
    for name, one in stacks.items() if not (same or turned) else ():
        if shapes[name] != one.shape:
            state = f"is {files.entries[name]}" if shapes[name] else "is missing"
            raise files.error(name, f"{state}, but the model's config calls for {list(one.shape)}")
    return own._replace(is_transposed=own.is_transposed == same)  # type: ignore[no-any-return]


def _parts(
    files: TensorFiles, stored: str, stack: str, role: str, stacking: Stacking, block_rows: int
) -> dict[str, Tensor]:
    weights, shape = files.entries[f"{stored.rpartition('.')[0]}.{stack}"].shape, files.entries[stored].shape
    if shape[:1] != weights[:1] or len(shape) not in {"bias": (2,), "activation_scale": (1,)}.get(role, (1, 3)):
        raise files.error(stored, f"is {files.entries[stored]}, which does not go with a stack of {list(weights)}")
    outline, side = torch.empty(shape, device="meta"), 1 + stacking.is_transposed
    outline = outline[:, None, None] if len(shape) == 1 else outline
    if stack == "gate_up_proj" and role != "bias":
        rows, n = outline.shape[side], weights[side]
        cuts_blocks = block_rows > 1 and (not stacking.is_concatenated or n // 2 % block_rows)
        if rows == 1:  # which the gate and the up projection share
            outline = outline.expand(*(2 if dim == side else -1 for dim in range(3)))
        elif rows != n and (rows % 2 or cuts_blocks):
            raise files.error(stored, "has blocks that span both the gate's and the up projection's rows")
    return {layer: part for layer, _, part in slices_of(stacking, stack + "_bias" * (role == "bias"), outline)}
