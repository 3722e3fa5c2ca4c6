"""The plain form of a quantized weight, which quantizers produce and the packer consumes."""

import warnings
from dataclasses import dataclass

import torch
from torch import Tensor

from qlinear.scheme import PER_CHANNEL, Scheme

STORED_FLOATS = (torch.bfloat16, torch.float16, torch.float32)


@dataclass(frozen=True)
class QuantizedWeight:
    """W[n, k] = (values[n, k] - zeros[n, g]) * scales[n, g], where g is g_idx[k] or else k // group_size."""

    values: Tensor  # int8 [N, K]
    scales: Tensor  # one of STORED_FLOATS, [N, groups]
    zeros: Tensor | None  # int8 or one of STORED_FLOATS, [N, groups]
    g_idx: Tensor | None  # int64 [K]
    group_size: int

    def dequantize(self) -> Tensor:
        weight = self.values.float()
        if self.zeros is not None:
            weight -= self._per_column(self.zeros)
        return weight.mul_(self._per_column(self.scales))

    def _per_column(self, per_group: Tensor) -> Tensor:
        if self.g_idx is not None:
            return per_group.float()[:, self.g_idx]
        if per_group.shape[1] == 1:
            return per_group.float()
        return per_group.float().repeat_interleave(self.group_size, dim=1)[:, : self.values.shape[1]]


def checked_weight(
    values: Tensor, scales: Tensor, zeros: Tensor | None, g_idx: Tensor | None, scheme: Scheme
) -> QuantizedWeight:
    """A caller's tensors as a QuantizedWeight on the device of `values`, or an error that says what is wrong."""
    values = _checked_values(real_tensor(values, "values"), scheme)
    n, k = values.shape
    scales = real_tensor(scales, "scales").to(values.device)
    if not scales.is_floating_point():
        raise TypeError(f"scales must be a float tensor, not {scales.dtype}")
    scales = stored_floats(scales, "scales")
    group_size = k if scheme.group_size == PER_CHANNEL else scheme.group_size

    if zeros is not None:
        zeros = _checked_zeros(real_tensor(zeros, "zeros").to(values.device), scales)
    elif not scheme.symmetric:
        raise ValueError(f"{scheme.name} needs zeros; for weights without zero points, use a symmetric scheme")

    # Shards of an act-order layer keep all the groups but only some columns, so there the scales set the count.
    groups = scales.shape[1] if g_idx is not None and scales.ndim == 2 else -(-k // group_size)
    if scales.shape == (1, 1) and groups == 1:
        scales, zeros = scales.expand(n, 1), None if zeros is None else zeros.expand(n, 1)
    if scales.shape != (n, groups):
        raise ValueError(
            f"scales must be [N, groups] = [{n}, {groups}] for values of [{n}, {k}] in {scheme}, but are "
            f"{list(scales.shape)}. Transpose them if they are [groups, N], or pass their group_size (-1: per channel)"
        )
    if g_idx is not None:
        g_idx = _checked_g_idx(real_tensor(g_idx, "g_idx").to(values.device), k, groups)
        if groups == -(-k // group_size) and torch.equal(g_idx, torch.arange(k, device=g_idx.device) // group_size):
            g_idx = None
    return QuantizedWeight(values, scales, zeros, g_idx, group_size)


def real_tensor(tensor: Tensor, name: str) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(tensor).__name__}")
    if tensor.is_meta:
        raise ValueError(f"{name} is on the meta device and holds no data; load it first")
    return tensor.detach()


def stored_floats(tensor: Tensor, name: str) -> Tensor:
    """`tensor` in a float type that the kernels read, with its values intact wherever float32 holds them."""
    if tensor.dtype not in STORED_FLOATS:
        converted = tensor.to(torch.bfloat16 if tensor.element_size() == 1 else torch.float32)
        if converted.isfinite().all() and not torch.equal(converted.double(), tensor.double()):
            warnings.warn(f"qlinear: {tensor.dtype} {name} were rounded to float32; pass float32", stacklevel=2)
        tensor = converted
    if not tensor.isfinite().all():
        raise ValueError(f"NaN or infinity in {name}")
    return tensor


def _checked_values(values: Tensor, scheme: Scheme) -> Tensor:
    low, high = scheme.code_range
    remedy = (
        f"QuantLinear.from_quantized takes one signed code in {low}..{high} per int8 element, as [N, K], and packs "
        "them itself. Unpack packed nibbles first, and subtract 8 from unsigned codes and their zero points"
    )
    if values.is_floating_point():
        raise TypeError(f"values must be int8 codes, not {values.dtype}; QuantLinear.from_float takes float weights")
    if values.dtype != torch.int8:
        raise TypeError(f"values are {values.dtype}, as packed or unsigned codes would be. {remedy}")
    if values.ndim != 2 or values.numel() == 0:
        raise ValueError(f"values must be a non-empty [N, K] matrix, not {list(values.shape)}")
    least, most = int(values.min()), int(values.max())
    if least < low or most > high:
        raise ValueError(f"values span {least}..{most}, as packed or unsigned codes would. {remedy}")
    return values


def _checked_zeros(zeros: Tensor, scales: Tensor) -> Tensor:
    if zeros.shape != scales.shape:
        raise ValueError(
            f"zeros must be unpacked and shaped like scales, {list(scales.shape)}, not {list(zeros.shape)}"
        )
    if zeros.is_floating_point():
        return stored_floats(zeros, "zeros")
    if not zeros.dtype.is_signed or zeros.is_complex():
        raise TypeError(f"zeros must be signed like the values, not {zeros.dtype}; subtract 8 from unsigned ones")
    if int(zeros.min()) < -128 or int(zeros.max()) > 127:
        raise ValueError("integer zeros must be unpacked and lie in -128..127")
    return zeros.to(torch.int8)


def _checked_g_idx(g_idx: Tensor, k: int, groups: int) -> Tensor:
    if g_idx.is_floating_point() or g_idx.is_complex() or g_idx.dtype == torch.bool:
        raise TypeError(f"g_idx must be an integer tensor, not {g_idx.dtype}")
    if g_idx.shape != (k,):
        raise ValueError(f"g_idx must name a group for each column, [{k}], but is {list(g_idx.shape)}")
    g_idx = g_idx.long()
    if int(g_idx.min()) < 0 or int(g_idx.max()) >= groups:
        raise ValueError(f"g_idx spans {int(g_idx.min())}..{int(g_idx.max())}, but scales have {groups} groups")
    return g_idx
