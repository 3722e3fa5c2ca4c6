"""qlinear's own format: a layer's buffers just as the kernels read them. The one format that knows their layout."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from qlinear.activations import StaticRange, checked_range
from qlinear.formats.base import CPU, Reader, Recipe, Shape, StoredModule
from qlinear.formats.settings import Settings
from qlinear.kernels import tiling
from qlinear.kernels.layout import (
    BUFFERS,
    ROW_ALIGNMENT,
    SCOPE_NAMES,
    TYPE_NAMES,
    VERSION,
    Layout,
    PackedWeight,
    Scope,
    Type,
    are_narrow,
    describe_header,
    pack,
    unpack,
    unpack_groups,
)
from qlinear.kernels.tiling import STEP, STRIP
from qlinear.plain import Activations, PlainLayer, activations_of, as_scheme, scheme_for
from qlinear.scheme import ALL, Scheme, count_of
from qlinear.weight import QuantizedWeight, checked_weight, require_no_nan

VERSION_KEY = "qlinear_format_version"
FLOAT_TYPES = (Type.FLOAT16, Type.BFLOAT16, Type.FLOAT32)


class PackedLayer(NamedTuple):
    packed: PackedWeight
    scheme: Scheme

    @classmethod
    def from_plain(cls, layer: PlainLayer) -> "PackedLayer":
        weight, scheme, static = packable(layer)
        return cls(pack(weight, scheme, static), scheme)

    def to_plain(self) -> PlainLayer:
        weight, scheme = unpack(self.packed), self.scheme
        (n, k), size, g_idx = weight.values.shape, scheme.group_size, weight.g_idx
        if g_idx is not None:  # which may only stand for groups of a size that the kernels lack
            largest = int(g_idx.bincount().max())
            size = size if largest <= size and count_of(k, size) == weight.scales.shape[1] else largest
            if count_of(k, size) == weight.scales.shape[1] and torch.equal(
                g_idx.cpu(), torch.arange(k, device=CPU) // size
            ):
                g_idx = None
        rows = ALL if scheme.block_rows == ALL and weight.block_rows == n else weight.block_rows
        weight = replace(weight, g_idx=g_idx, group_size=size, block_rows=rows)
        return PlainLayer(scheme.weights, weight, activations_of(scheme, _static_range(self.packed)))


def packable(layer: PlainLayer) -> tuple[QuantizedWeight, Scheme, StaticRange | None]:
    """The arguments of `pack`, checked."""
    weight, scheme = as_scheme(layer)
    weight = checked_weight(weight.values, weight.scales, weight.zeros, weight.g_idx, scheme)
    return weight, scheme, layer.activations.static if layer.activations else None


def packed_settings() -> dict[str, Any]:
    # transformers refuses a config without quant_method. Given an unknown one, it would fill in random weights.
    return {VERSION_KEY: VERSION, "note": "Packed for qlinear's kernels. Load it with qlinear.from_pretrained."}


class PackedReader(Reader):
    name = "packed"
    markers = ("header", *BUFFERS)

    def __init__(self, settings: Settings) -> None:
        settings.choice(VERSION_KEY, [VERSION], VERSION, "a newer qlinear wrote this, so upgrade; this ")
        settings.choice("quant_method", ["qlinear"], "qlinear", f"{VERSION_KEY} contradicts it; ")
        settings.accept("note")

    def prepare(self, module: StoredModule) -> Recipe:
        layout, scheme, columns = _read_header(module)
        expected = _expected_buffers(layout, columns)
        for suffix, (dtype, shape) in expected.items():
            module.claim(suffix, [dtype], shape, why=str(scheme))

        def read(device: torch.device) -> PackedLayer:
            buffers: dict[str, Any] = dict.fromkeys(BUFFERS) | {name: module.read(name, device) for name in expected}
            packed = PackedWeight(**buffers, layout=layout)
            _check_values(module, packed, scheme)
            return PackedLayer(packed, scheme)

        return module.recipe(scheme.weights, "codes", read)


def _read_header(module: StoredModule) -> tuple[Layout, Scheme, int]:
    entry = module.entry("header")
    module.claim(
        "header",
        ["I32"],
        entry.shape if entry and len(entry.shape) == 1 and entry.shape[0] < 256 else (len(Layout._fields) + 2,),
    )
    header = module.read("header", CPU).tolist()
    if len(header) != len(Layout._fields) + 2 or header[0] != VERSION:
        raise module.error("header", f"has {describe_header(header)}")
    layout, columns = Layout(*header[1:-1]), header[-1]
    if (layout.n, layout.k) != (module.n, module.k):
        raise module.error("header", f"is of a [{layout.n}, {layout.k}] layer, not of [{module.n}, {module.k}]")
    with module.blame("header"):
        return layout, _scheme_of(layout, columns), columns


def _scheme_of(layout: Layout, columns: int) -> Scheme:
    """Raises ValueError for a layout that `pack` cannot have made."""
    int4_zero_types = (Type.INT4,) if layout.input_type else FLOAT_TYPES
    zero_types = (Type.NONE, Type.INT8, *(int4_zero_types if layout.bits == 4 else ()))
    input_types = (Type.INT8, Type.E4M3) if layout.bits == 4 else (layout.weight_type,)
    whole_row = not columns and layout.group_size >= layout.k
    if not (
        layout.weight_type in (Type.INT4, Type.INT8, Type.E4M3)
        and layout.input_type in (Type.NONE, *input_types)
        and layout.scale_type in FLOAT_TYPES
        and layout.zero_type in zero_types
        and layout.scope in (range(len(SCOPE_NAMES)) if layout.input_type else [Scope.TOKEN])
        and (layout.weight_type == Type.E4M3 or layout.scope in (Scope.TOKEN, Scope.STATIC))
        and layout.asymmetric in (0, layout.input_type == Type.INT8)
        and min(layout.block_rows, layout.group_size) > 0
        and (not whole_row or layout.group_size == max(STEP, tiling.next_power_of_two(layout.k)))
        and (not columns or (layout.tiled and columns >= layout.k and columns % layout.group_size == 0))
    ):
        raise ValueError(f"no layer has the layout {layout}")
    activations = None
    if layout.input_type:
        static = layout.scope == Scope.STATIC
        scope = "token" if static else SCOPE_NAMES[layout.scope]
        activations = Activations(TYPE_NAMES[layout.input_type], scope, static or not layout.asymmetric)
    # One group of 128 columns and a scale per channel are the same layout. Either reading gives the same model.
    grouped = not whole_row or (layout.k == STEP and (layout.tiled or layout.scope == Scope.GROUP))
    rows = ALL if layout.block_rows == layout.n > 1 and not grouped else layout.block_rows
    size = layout.group_size if grouped else ALL
    scheme = scheme_for(TYPE_NAMES[layout.weight_type], activations, size, rows, not layout.zero_type)
    if layout.tiled != (not scheme.is_blockwise):
        raise ValueError(f"no layer has the layout {layout}")
    return scheme


def _expected_buffers(layout: Layout, columns: int) -> dict[str, tuple[str, Shape]]:
    n, width = layout.n, columns or layout.k
    groups = count_of(width, layout.group_size)
    expected: dict[str, tuple[str, Shape]] = {"input_range": ("U8", (8,))} if layout.scope == Scope.STATIC else {}
    if not layout.tiled:
        return expected | {
            "codes": ("U8", (n, count_of(width, ROW_ALIGNMENT) * ROW_ALIGNMENT)),
            "groups": ("U8", (count_of(n, layout.block_rows), 4 * groups)),
            **({"channels": ("U8", (4 * n,))} if layout.asymmetric else {}),
        }
    strips, per_step = count_of(n, STRIP), max(1, STEP // layout.group_size)
    return expected | {
        "codes": ("U8", (count_of(width, STEP), strips, STRIP * STEP * layout.bits // 8)),
        "groups": ("U8", (count_of(groups, per_step), strips, per_step, layout.group_bytes)),
        "channels": ("I8", (strips * STRIP,)),
        **({"columns": ("I32", (columns,))} if columns else {}),
    }


def _check_values(module: StoredModule, packed: PackedWeight, scheme: Scheme) -> None:
    """All that the kernels take on trust, padding included."""
    layout = packed.layout
    scales, zeros = unpack_groups(packed)
    if not all(part.isfinite().all() for part in (scales, zeros) if part is not None):
        raise module.error("groups", "holds scales or zeros that are NaN or infinite")
    if zeros is not None and layout.zero_type == Type.INT4 and not are_narrow(zeros):
        raise module.error("groups", "holds zeros beyond -8..8, though the header says otherwise")
    if layout.tiled and packed.channels is not None:
        with module.blame("groups"):
            exponents = tiling.channel_exponents(scales, zeros, layout.bits)
        if not torch.equal(packed.channels[: layout.n], exponents[: layout.n]):
            raise module.error("channels", "does not agree with the scales")
    elif packed.channels is not None and not packed.channels.view(torch.float32).isfinite().all():
        raise module.error("channels", "holds NaN or infinity")
    if layout.weight_type == Type.E4M3:
        with module.blame("codes"):
            require_no_nan(packed.codes)
    if packed.columns is not None:
        expected = torch.arange(layout.k - len(packed.columns), layout.k, dtype=torch.int32, device=CPU).clamp(min=-1)
        if not torch.equal(packed.columns.sort().values.cpu(), expected):
            raise module.error("columns", "does not name each column once")
    if static := _static_range(packed):
        with module.blame("input_range"):
            checked_range(*static, scheme)
            if bool(static.zero) != layout.asymmetric:
                raise ValueError("the header disagrees about its zero point")


def _static_range(packed: PackedWeight) -> StaticRange | None:
    return None if packed.input_range is None else StaticRange(*packed.input_range.view(torch.float32).tolist())
