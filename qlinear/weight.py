"""The plain form of a quantized weight, which quantizers produce and the packer consumes."""

import warnings
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from qlinear import fp4
from qlinear.number_types import FLOAT_TYPES, Number, decode
from qlinear.scheme import ALL, Scheme


@dataclass(frozen=True)
class QuantizedWeight:
    """W[n, k] = (values[n, k] - zeros[b, g]) * scales[b, g] * global_scale.

    b is n // block_rows, and g is g_idx[k] or else k // group_size.
    """

    values: Tensor  # [N, K], in the dtype of their Number
    scales: Tensor  # one of FLOAT_TYPES, or of FP4_SCALES; [blocks, groups]
    zeros: Tensor | None  # int8 or one of FLOAT_TYPES, shaped like scales
    g_idx: Tensor | None  # int64 [K]
    group_size: int
    block_rows: int = 1
    # These are float32, with a sign as fp4.py describes it.
    global_scale: Tensor | None = None  # NVFP4's: [1, 1] or [N, 1]
    fp4_input_scale: Tensor | None = None  # [1, 1], if a file asks for FP4 activations; 1 in MXFP4. It is only kept

    @property
    def full_scales(self) -> Tensor:
        """float32, with the global scale applied."""
        scales = self.scales.float()
        return scales if self.global_scale is None else fp4.with_global_scale(scales, self.global_scale)

    @property
    def float_dtype(self) -> torch.dtype:
        """What a float layer with this weight most likely had."""
        return self.scales.dtype if self.scales.dtype in FLOAT_TYPES else torch.bfloat16

    def rows(self, rows: slice | Tensor) -> "QuantizedWeight":
        """Of a weight with scales for each row."""
        zeros, shared = None if self.zeros is None else self.zeros[rows], self.global_scale
        shared = shared if shared is None or len(shared) == 1 else shared[rows]
        return replace(self, values=self.values[rows], scales=self.scales[rows], zeros=zeros, global_scale=shared)

    def dequantize(self) -> Tensor:
        weight = decode(self.values)
        if self.zeros is not None:
            weight -= self.spread(self.zeros)
        return weight.mul_(self.spread(self.full_scales))

    def spread(self, per_block: Tensor) -> Tensor:
        """Scales or zeros, as float32 that broadcasts to [N, K]."""
        (n, k), spread = self.values.shape, per_block.float()
        if self.block_rows > 1 and len(spread) > 1:
            spread = spread.repeat_interleave(self.block_rows, dim=0)[:n]
        if self.g_idx is not None:
            return spread[:, self.g_idx]
        return spread if spread.shape[1] == 1 else spread.repeat_interleave(self.group_size, dim=1)[:, :k]


def checked_weight(
    values: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    g_idx: Tensor | None,
    scheme: Scheme,
    global_scale: Tensor | float | None = None,
) -> QuantizedWeight:
    """A caller's tensors as a QuantizedWeight on the device of `values`, or an error that says what is wrong."""
    values = _checked_values(real_tensor(values, "values"), scheme)
    n, k = values.shape
    scales = real_tensor(scales, "scales").to(values.device)
    if scheme.weights is Number.NVFP4:
        global_scale = fp4.checked_global_scale(1.0 if global_scale is None else global_scale, n).to(values.device)
    elif global_scale is not None:
        raise ValueError(f"{scheme.name} takes no global_scale; only nvfp4 has one")
    if not scales.is_floating_point() and not scheme.weights.is_fp4:
        raise TypeError(f"scales must be a float tensor, not {scales.dtype}")
    scales = fp4.checked_scales(scales, scheme.weights) if scheme.weights.is_fp4 else stored_floats(scales, "scales")
    if (scheme.is_blockwise or scheme.weights.is_fp4) and (zeros is not None or g_idx is not None):
        raise ValueError(f"{scheme.name} takes neither zeros nor g_idx; w8a16 and the w4 schemes do")
    if zeros is not None:
        zeros = _checked_zeros(real_tensor(zeros, "zeros").to(values.device), scales, scheme)
    elif not scheme.symmetric:
        raise ValueError(f"{scheme.name} needs zeros; for weights without zero points, use a symmetric scheme")

    group_size = k if scheme.group_size == ALL else scheme.group_size
    block_rows = n if scheme.block_rows == ALL else scheme.block_rows
    # Shards of an act-order layer keep all the groups but only some columns, so there the scales set the count.
    groups = scales.shape[1] if g_idx is not None and scales.ndim == 2 else -(-k // group_size)
    if scales.numel() == groups == 1 and scales.ndim <= 2:  # one scale for the tensor
        shape = (-(-n // block_rows), 1)
        scales, zeros = scales.reshape(1, 1).expand(shape), None if zeros is None else zeros.reshape(1, 1).expand(shape)
    if scales.shape == (n, groups):  # such as merged layers, which each had one scale
        block_rows = 1
    if scales.shape != (-(-n // block_rows), groups):
        raise ValueError(
            f"scales must be [{-(-n // block_rows)}, {groups}] for values of [{n}, {k}] in {scheme}, but are "
            f"{list(scales.shape)}. Transpose them if they are [groups, N], or pass their group_size (-1: per channel)"
        )
    if g_idx is not None:
        g_idx = _checked_g_idx(real_tensor(g_idx, "g_idx").to(values.device), k, groups)
        if groups == -(-k // group_size) and torch.equal(g_idx, torch.arange(k, device=g_idx.device) // group_size):
            g_idx = None
    weight = QuantizedWeight(values, scales, zeros, g_idx, group_size, block_rows, global_scale)
    return within_float32(weight) if scheme.weights.is_fp4 else weight


def within_float32(weight: QuantizedWeight) -> QuantizedWeight:
    """For FP4, whose largest scales hold only the smaller codes."""
    if not (weight.full_scales.max() * Number.MXFP4.high).isfinite() and not weight.dequantize().isfinite().all():
        raise ValueError("the codes times their scales pass the range of float32")
    return weight


def require_type(tensor: Tensor, kind: Number, name: str) -> None:
    if tensor.dtype != kind.dtype:
        raise TypeError(f"{name} must be {kind.dtype}; {tensor.dtype} is not supported")


def require_no_nan(e4m3: Tensor) -> None:
    if e4m3.view(torch.uint8).max() == 0xFF or e4m3.view(torch.int8).max() == 0x7F:
        raise ValueError("NaN in values")


def extremes(tensor: Tensor) -> Tensor:
    """The least and the greatest value, which show any NaN or infinity without scratch of the tensor's size."""
    return torch.stack(tensor.detach().aminmax()) if tensor.numel() and tensor.element_size() > 1 else torch.zeros(2)


def real_tensor(tensor: Tensor, name: str) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(tensor).__name__}")
    if tensor.is_meta:
        raise ValueError(f"{name} is on the meta device and holds no data; load it first")
    return tensor.detach()


def stored_floats(tensor: Tensor, name: str) -> Tensor:
    """`tensor` in a float type that the kernels read, with its values intact wherever float32 holds them."""
    if tensor.dtype not in FLOAT_TYPES:
        converted = tensor.to(torch.bfloat16 if tensor.element_size() == 1 else torch.float32)
        if converted.isfinite().all() and not torch.equal(converted.double(), tensor.double()):
            warnings.warn(f"qlinear: {tensor.dtype} {name} were rounded to float32; pass float32", stacklevel=2)
        tensor = converted
    if not tensor.isfinite().all():
        raise ValueError(f"NaN or infinity in {name}")
    return tensor


def _checked_values(values: Tensor, scheme: Scheme) -> Tensor:
    kind, low, high = scheme.weights, scheme.weights.low, scheme.weights.high
    remedy = (
        f"QuantLinear.from_quantized takes one signed code in {low}..{high} per int8 element, as [N, K], and packs "
        f"them itself. Unpack packed codes first, and subtract {-low} from unsigned ones and their zero points"
    )
    if values.is_floating_point() and values.element_size() > 1:
        raise TypeError(f"values must be {kind} codes, not {values.dtype}; QuantLinear.from_float takes floats")
    if kind.is_fp4:
        remedy = (
            f"{scheme.name} takes one E2M1 code in 0..15 per uint8 element, as [N, K]. Unpack packed codes first: the "
            "even column is in the low four bits"
        )
        if values.dtype != torch.uint8:
            raise TypeError(f"values are {values.dtype}. {remedy}")
    elif not kind.is_integer:
        require_type(values, kind, f"values for {scheme.name}")
    elif values.is_floating_point():
        raise TypeError(f"{scheme.name} takes int8 values, not {values.dtype}; choose one of the fp8 schemes")
    elif values.dtype != torch.int8:
        raise TypeError(f"values are {values.dtype}, as packed or unsigned codes would be. {remedy}")
    if values.ndim != 2 or values.numel() == 0:
        raise ValueError(f"values must be a non-empty [N, K] matrix, not {list(values.shape)}")
    if kind is Number.E4M3:
        require_no_nan(values)
    elif int(values.max()) > 15 if kind.is_fp4 else not kind.holds(values):
        raise ValueError(f"values span {values.min()}..{values.max()}, as packed or unsigned codes would. {remedy}")
    return values


def _checked_zeros(zeros: Tensor, scales: Tensor, scheme: Scheme) -> Tensor:
    if zeros.shape != scales.shape:
        raise ValueError(
            f"zeros must be unpacked and shaped like scales, {list(scales.shape)}, not {list(zeros.shape)}"
        )
    if zeros.is_floating_point():
        if not scheme.weights.takes_float_zeros(scheme.activations):
            raise TypeError(f"{scheme.name} takes integer zeros, not {zeros.dtype}; only w4a16 takes float ones")
        return stored_floats(zeros, "zeros")
    if not zeros.dtype.is_signed or zeros.is_complex():
        raise TypeError(
            f"zeros must be signed like the values, not {zeros.dtype}; "
            f"subtract {-scheme.weights.low} from unsigned ones"
        )
    if not Number.INT8.holds(zeros):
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
