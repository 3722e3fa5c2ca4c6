"""Shows quantized stacks of experts as the single layers that the readers take."""

import copy
import re
from typing import Any

import torch
from torch import Tensor

from qlinear.checkpoints.files import TensorFiles
from qlinear.formats.base import Stacks
from qlinear.formats.tensors import FLOATS, Entry
from qlinear.hf.names import LoadNames
from qlinear.models.stacks import Stacking, slices_of, stacked_parameters, stacking_of

DOWN = re.compile(r"(.*\bexperts)\.down_proj(\w*)")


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


def unstacked(files: TensorFiles, model: Any, names: LoadNames, stacks: Stacks) -> TensorFiles:
    result, codes = UnstackedFiles(files), next(iter(stacks.roles))
    for found in filter(None, map(DOWN.fullmatch, files.entries)):
        module = model.get_submodule((names.renamed(f"{found[1]}.down_proj") or "").removesuffix(".down_proj"))
        if found[2] != codes or files.entries[found[0]].dtype in FLOATS or not (stacking := stacking_of(module)):
            continue
        if stacks.order == "either":
            stacking = _stored_stacking(files, found[1], module)
        elif stacks.order == "outputs first":
            stacking = stacking._replace(is_transposed=False)
        for stack, parameter in stacked_parameters(module).items():
            weights = (parameter if stacking == stacking_of(module) or parameter.ndim < 3 else parameter.mT).shape
            for suffix, role in stacks.roles.items() if parameter.ndim == 3 else ():
                if (stored := f"{found[1]}.{stack}{suffix}") in files.entries:
                    outline = _outline(files, stored, weights, stacking, role, is_codes=suffix == codes)
                    if stack == "gate_up_proj" and role != "bias" and suffix != codes:
                        outline = _for_both_halves(files, stored, outline, weights, stacking, stacks.block_rows)
                    parts = slices_of(stacking, stack + "_bias" * (role == "bias"), outline)
                    result.split(stored, {f"{found[1]}.{layer}.{role}": part for layer, _, part in parts})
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


def _outline(
    files: TensorFiles, stored: str, weights: torch.Size, stacking: Stacking, role: str, is_codes: bool
) -> Tensor:
    """An empty tensor like the stored one, viewed so that it has the axes of `weights`, which are the float stack's."""
    shape, side = files.entries[stored].shape, 1 + stacking.is_transposed
    outline = torch.empty(shape, device="meta")
    if role == "bias" or is_codes:
        sizes = (weights[0], weights[side])
        fits = shape == sizes if role == "bias" else len(shape) in (3, 5 - side) and (shape[0], shape[side]) == sizes
    else:  # a scale for all experts, for each, for each row, or for each group or block
        if len(shape) == 2:
            outline = outline.unsqueeze(3 - side)
        elif len(shape) < 2:
            outline = outline.view(-1, 1, 1).expand(weights[0] if outline.numel() == 1 else -1, -1, -1)
        fits = outline.ndim == 3 and len(outline) == weights[0]
    if not fits:
        raise files.error(stored, f"is {files.entries[stored]}, which does not go with a stack of {list(weights)}")
    return outline


def _for_both_halves(
    files: TensorFiles, stored: str, scales: Tensor, weights: torch.Size, stacking: Stacking, block_rows: int
) -> Tensor:
    side = 1 + stacking.is_transposed
    rows, n = scales.shape[side], weights[side]
    if rows == 1:  # which the gate and the up projection share
        return scales.expand(*(2 if dim == side else -1 for dim in range(3)))
    if rows != n and (rows % 2 or (block_rows > 1 and (not stacking.is_concatenated or n // 2 % block_rows))):
        raise files.error(stored, "has blocks that span both the gate's and the up projection's rows")
    return scales
