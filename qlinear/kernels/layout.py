"""The packed form that every kernel reads, and the exact way back. docs/layout.md describes it."""

from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.nn.functional import pad

from qlinear.activations import StaticRange
from qlinear.kernels import fp4_tiling, tiling
from qlinear.kernels.tiling import STEP, STRIP
from qlinear.number_types import FLOAT_TYPES, FP4_SCALES, STORED, Number
from qlinear.scheme import Scheme, count_of
from qlinear.weight import QuantizedWeight

VERSION = 1
ROW_ALIGNMENT = 16  # bytes, as TMA needs
KERNEL_DTYPES = (torch.bfloat16, torch.float16)
SCOPES = ("token", "group", "tensor", "static")  # numbered as in csrc/common/types.h


class Layout(NamedTuple):
    """What it takes to read a packed weight's tensors, and to quantize its input. Plain ints, as they are stored."""

    n: int
    k: int
    weight_type: int
    tiled: int  # or else plain: row-major, for FP8 and W8A8
    block_rows: int
    group_size: int  # a power of two, in packed columns
    scale_type: int
    zero_type: int  # int4 stands for int8 within -8..8, which the 8-bit tensor cores can take with the codes
    input_type: int
    scope: int
    asymmetric: int  # whether activations have zero points

    def as_text(self) -> str:
        """For the op. A string passes the dispatcher, and torch.compile's guards, faster than a list does."""
        return " ".join(f"{field:d}" for field in self)

    @classmethod
    def from_text(cls, text: str) -> "Layout":
        return cls(*map(int, text.split()))

    @property
    def weights(self) -> Number:
        return STORED[self.weight_type]

    @property
    def zeros(self) -> Number | None:
        return STORED.get(self.zero_type)

    @property
    def inputs(self) -> Number | None:
        return STORED.get(self.input_type)

    @property
    def is_static(self) -> bool:
        return SCOPES[self.scope] == "static"

    @property
    def group_bytes(self) -> int:
        """The scales and zeros of one strip and group, when tiled."""
        return STRIP * sum(STORED[kind].dtype.itemsize for kind in (self.scale_type, self.zero_type) if kind)

    @property
    def groups_per_record(self) -> int:
        return fp4_tiling.GROUPS_PER_RECORD if self.weights.is_fp4 else 1


class PackedWeight(NamedTuple):
    codes: Tensor  # uint8. Tiled: [steps, strips, block]. Plain: [N, K rounded up].
    groups: Tensor  # uint8. Tiled: [spans, strips, records per step, scales and zeros]. Plain: float32 scales.
    channels: (
        Tensor | None
    )  # Tiled: exponents, or FP4's factors. Plain, if the input has zero points: each row's float32 sum.
    columns: Tensor | None  # act-order, int32: the input column behind each packed one, or -1 for padding
    input_range: Tensor | None  # the bits of a static float32 scale and zero point, or of an unused fp4_input_scale
    layout: Layout

    @property
    def width(self) -> int:
        """K, or more where act-order pads it."""
        return self.layout.k if self.columns is None else len(self.columns)

    def rows(self, start: int, stop: int) -> "PackedWeight":
        """A view that `unpack` takes, from a row that starts a strip and a block, unless there is only one block."""
        layout = self.layout
        unit = STRIP if layout.tiled else layout.block_rows
        units = slice(start // unit, -(-stop // unit))
        codes = self.codes[:, units] if layout.tiled else self.codes[start:stop]
        groups = self.groups[:, units] if layout.tiled else self.groups[units]
        channels = self.channels
        if channels is not None and layout.weights.is_fp4:  # no other type needs them to be unpacked
            channels = channels.view(-1, STRIP * torch.float32.itemsize)[units].flatten()
        return self._replace(codes=codes, groups=groups, channels=channels, layout=layout._replace(n=stop - start))

    def static_range(self) -> StaticRange | None:
        bits = self.input_range if self.layout.is_static else None
        return None if bits is None else StaticRange(*bits.view(torch.float32).tolist())

    def global_scale_multiplies(self) -> bool:
        factors = self.channels if self.layout.weights is Number.NVFP4 else None
        return factors is not None and bool(factors.view(torch.float32)[0] > 0)

    def kernel_dtypes(self) -> tuple[torch.dtype, ...]:
        """The types of input that the kernels take with this weight."""
        if self.layout.weights is not Number.MXFP4:
            return KERNEL_DTYPES
        return fp4_tiling.exact_dtypes(_fp4_scales(self)[0])

    def header(self) -> list[int]:
        """The layout as numbers, so that saved tensors cannot be read as another kind's."""
        return [VERSION, *self.layout, 0 if self.columns is None else len(self.columns)]

    def tensors(self) -> dict[str, Tensor]:
        """All that it takes to restore this weight, as a layer's state_dict names it."""
        header = torch.tensor(self.header(), dtype=torch.int32, device=self.codes.device)
        return {name: tensor for name in BUFFERS if (tensor := getattr(self, name)) is not None} | {"header": header}


BUFFERS = PackedWeight._fields[:-1]


def describe_header(header: list[int]) -> str:
    if len(header) != len(Layout._fields) + 2 or header[0] != VERSION:
        return f"an unknown layout {header} (this qlinear reads version {VERSION}; a newer one may read it)"
    names = {0: "none", **STORED}
    fields = zip((*Layout._fields, "act_order_columns"), header[1:], strict=True)
    return " ".join(
        f"{field}={names.get(value, value) if field.endswith('_type') else value}" for field, value in fields
    )


def pack(weight: QuantizedWeight, scheme: Scheme, static: StaticRange | None = None) -> PackedWeight:
    values, columns = weight.values, None
    n, k = values.shape
    if weight.scales.shape[1] == 1 and not scheme.weights.is_fp4:
        group_size = max(STEP, tiling.next_power_of_two(k))
    elif weight.g_idx is None:
        group_size = weight.group_size
    else:
        columns, group_size = tiling.sort_columns(weight.g_idx, weight.scales.shape[1])
        values = pad(values, (0, 1))[:, columns]  # -1 picks the added column of zeros
    layout = Layout(
        n=n,
        k=k,
        weight_type=scheme.weights.stored,
        tiled=int(not scheme.is_blockwise),
        block_rows=weight.block_rows,
        group_size=group_size,
        scale_type=(FP4_SCALES.get(scheme.weights) or FLOAT_TYPES[weight.scales.dtype]).stored,
        zero_type=_zero_type(weight.zeros, scheme),
        input_type=scheme.activations.stored if scheme.activations else 0,
        scope=SCOPES.index("static" if static else scheme.activation_scope),
        asymmetric=int(static.zero != 0 if static else not scheme.symmetric_activations),
    )
    if scheme.weights.is_fp4:
        kept = None if weight.fp4_input_scale is None else _as_bytes(weight.fp4_input_scale.flatten())
        groups, factors = fp4_tiling.tile_scales(weight, scheme.weights)
        return PackedWeight(fp4_tiling.tile_codes(values), groups, factors, None, kept, layout)
    input_range = None if static is None else _as_bytes(torch.tensor(static, dtype=torch.float32, device=values.device))
    if not layout.tiled:
        sums = _as_bytes(weight.dequantize().sum(1, dtype=torch.float64).float()) if layout.asymmetric else None
        codes, groups = aligned_rows(values).clone(), _as_bytes(weight.scales.float())
        return PackedWeight(codes, groups, sums, None, input_range, layout)
    parts = [tiling.tile_groups(part, group_size) for part in (weight.scales, weight.zeros) if part is not None]
    exponents = tiling.channel_exponents(weight.scales, weight.zeros, layout.weights.bits)
    codes = tiling.tile_codes(values, layout.weights.bits)
    return PackedWeight(codes, torch.cat(parts, -1), exponents, columns, input_range, layout)


def _zero_type(zeros: Tensor | None, scheme: Scheme) -> int:
    if zeros is None:
        return 0
    if scheme.activations and are_narrow(zeros):
        return Number.INT4.stored
    return FLOAT_TYPES.get(zeros.dtype, Number.INT8).stored


def are_narrow(zeros: Tensor) -> bool:
    return bool(((zeros >= -8) & (zeros <= 8)).all())


def unpack(packed: PackedWeight) -> QuantizedWeight:
    layout = packed.layout
    n, k, group_size = layout.n, layout.k, layout.group_size
    if layout.weights.is_fp4:
        values, (scales, global_scale) = fp4_tiling.untile_codes(packed.codes)[:n, :k], _fp4_scales(packed)
        kept = None if packed.input_range is None else packed.input_range.view(torch.float32)[None]
        return QuantizedWeight(values, scales, None, None, group_size, 1, global_scale, kept)
    scales, zeros = unpack_groups(packed)
    if not layout.tiled:
        values = packed.codes.view(layout.weights.dtype)[:, :k]
        return QuantizedWeight(values, scales, None, None, group_size, layout.block_rows)

    values, g_idx = tiling.untile_codes(packed.codes, layout.weights.bits)[:n], None
    if packed.columns is None:
        values, groups = values[:, :k], -(-k // group_size)
    else:
        positions = packed.columns.argsort()[-k:]  # the padding sorts first
        values, g_idx, groups = values[:, positions], positions // group_size, len(packed.columns) // group_size
    return QuantizedWeight(
        values, scales[:n, :groups], zeros if zeros is None else zeros[:n, :groups], g_idx, group_size
    )


def unpack_groups(packed: PackedWeight) -> tuple[Tensor, Tensor | None]:
    """The scales and the zeros, with their padding."""
    layout, scale_dtype = packed.layout, STORED[packed.layout.scale_type].dtype
    if not layout.tiled:
        return packed.groups.view(torch.float32).to(scale_dtype), None
    split = STRIP * scale_dtype.itemsize
    zeros = tiling.untile_groups(packed.groups[..., split:], layout.zeros.dtype) if layout.zeros else None
    return tiling.untile_groups(packed.groups[..., :split], scale_dtype), zeros


def _fp4_scales(packed: PackedWeight) -> tuple[Tensor, Tensor | None]:
    layout, channels = packed.layout, cast(Tensor, packed.channels)
    scales, global_scale = fp4_tiling.untile_scales(packed.groups, channels, layout.weights)
    groups = count_of(layout.k, layout.group_size)
    return scales[: layout.n, :groups], None if global_scale is None else global_scale[: layout.n]


def aligned_rows(matrix: Tensor) -> Tensor:
    """An 8-bit matrix as contiguous bytes whose rows are aligned. It is copied only if it has to be."""
    rows = matrix.view(torch.uint8)
    if padding := -rows.shape[1] % ROW_ALIGNMENT:
        rows = pad(rows, (0, padding))
    rows = rows.contiguous()
    return rows.clone() if rows.data_ptr() % ROW_ALIGNMENT else rows


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.flatten().clone().view(torch.uint8).view(*tensor.shape[:-1], -1)
