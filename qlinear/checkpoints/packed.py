"""qlinear's own format: a layer's buffers just as the kernels read them. The one format that knows their layout."""

from typing import Any

import torch

from qlinear import fp4
from qlinear.activations import Activations, checked_range
from qlinear.formats.base import CPU, Reader, Recipe, Shape, StoredModule
from qlinear.formats.fp4 import FP4_INPUTS_NOTICE
from qlinear.formats.settings import Settings
from qlinear.kernels import fp4_tiling, tiling
from qlinear.kernels import layout as layouts
from qlinear.kernels.layout import BUFFERS, ROW_ALIGNMENT, SCOPES, VERSION, Layout, PackedWeight
from qlinear.kernels.packed import PackedLayer
from qlinear.kernels.tiling import STEP, STRIP
from qlinear.number_types import FLOAT_TYPES, FP4_GROUPS, FP4_SCALES, STORED, WEIGHT_TYPES, Number
from qlinear.plain import scheme_for
from qlinear.scheme import ALL, Scheme, count_of
from qlinear.weight import require_no_nan, within_float32

VERSION_KEY = "qlinear_format_version"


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
        if layout.weights.is_fp4 and module.entry("input_range"):
            expected["input_range"] = ("U8", (4,))
            self.notices.add(FP4_INPUTS_NOTICE, module.name)
        for suffix, (dtype, shape) in expected.items():
            module.claim(suffix, [dtype], shape, why=str(scheme))

        def read(device: torch.device) -> PackedLayer:
            buffers: dict[str, Any] = dict.fromkeys(BUFFERS) | {name: module.read(name, device) for name in expected}
            packed = PackedWeight(**buffers, layout=layout)
            (_check_fp4 if layout.weights.is_fp4 else _check_values)(module, packed, scheme)
            return PackedLayer(packed, scheme)

        return module.recipe(scheme.weights, "codes", read)


def _read_header(module: StoredModule) -> tuple[Layout, Scheme, int]:
    entry = module.entry("header")
    plausible = entry and len(entry.shape) == 1 and entry.shape[0] < 256  # another version's may have another length
    module.claim("header", ["I32"], entry.shape if entry and plausible else (len(Layout._fields) + 2,))
    header = module.read("header", CPU).tolist()
    if len(header) != len(Layout._fields) + 2 or header[0] != VERSION:
        raise module.error("header", f"has {layouts.describe_header(header)}")
    layout, columns = Layout(*header[1:-1]), header[-1]
    if (layout.n, layout.k) != (module.n, module.k):
        raise module.error("header", f"is of a [{layout.n}, {layout.k}] layer, not of [{module.n}, {module.k}]")
    with module.blame("header"):
        return layout, _scheme_of(layout, columns), columns


def _scheme_of(layout: Layout, columns: int) -> Scheme:
    """Raises ValueError for a layout that `pack` cannot have made."""
    if (weights := STORED.get(layout.weight_type)) is None or weights not in WEIGHT_TYPES:
        raise ValueError(f"no layer has the layout {layout}")
    if weights.is_fp4:
        size, scales = FP4_GROUPS[weights], FP4_SCALES[weights].stored
        if columns or layout != Layout(layout.n, layout.k, weights.stored, 1, 1, size, scales, 0, 0, 0, 0):
            raise ValueError(f"no layer has the layout {layout}")
        return scheme_for(weights, None, size, block_rows=1, symmetric=True)
    inputs, floats = layout.inputs, [kind.stored for kind in FLOAT_TYPES.values()]
    zero_types = [0, Number.INT8.stored, *floats * weights.takes_float_zeros(inputs)]
    zero_types += [Number.INT4.stored] * (weights is Number.INT4 and inputs is not None)
    whole_row = not columns and layout.group_size >= layout.k
    if not (
        (not layout.input_type or inputs in weights.inputs)
        and layout.scale_type in floats
        and layout.zero_type in zero_types
        and layout.scope in map(SCOPES.index, (*weights.scopes, "static") if inputs else ["token"])
        and layout.asymmetric in (0, inputs is not None and inputs.is_integer)
        and layout.tiled == (not weights.is_blockwise(inputs))
        and min(layout.block_rows, layout.group_size) > 0
        and (not whole_row or layout.group_size == max(STEP, tiling.next_power_of_two(layout.k)))
        and (not columns or (layout.tiled and columns >= layout.k and columns % layout.group_size == 0))
    ):
        raise ValueError(f"no layer has the layout {layout}")
    activations = None
    if inputs:
        static = layout.is_static
        scope = "token" if static else SCOPES[layout.scope]
        activations = Activations(inputs, scope, static or not layout.asymmetric)
    # One group of 128 columns and a scale per channel are the same layout. Either reading gives the same model.
    grouped = not whole_row or (layout.k == STEP and (layout.tiled or SCOPES[layout.scope] == "group"))
    rows = ALL if layout.block_rows == layout.n > 1 and not grouped else layout.block_rows
    size = layout.group_size if grouped else ALL
    return scheme_for(weights, activations, size, rows, symmetric=not layout.zero_type)


def _expected_buffers(layout: Layout, columns: int) -> dict[str, tuple[str, Shape]]:
    n, width = layout.n, columns or layout.k
    groups = count_of(width, layout.group_size)
    expected: dict[str, tuple[str, Shape]] = {"input_range": ("U8", (8,))} if layout.is_static else {}
    if not layout.tiled:
        return expected | {
            "codes": ("U8", (n, count_of(width, ROW_ALIGNMENT) * ROW_ALIGNMENT)),
            "groups": ("U8", (count_of(n, layout.block_rows), 4 * groups)),
            **({"channels": ("U8", (4 * n,))} if layout.asymmetric else {}),
        }
    strips, per_step, joined = count_of(n, STRIP), max(1, STEP // layout.group_size), layout.groups_per_record
    return expected | {
        "codes": ("U8", (count_of(width, STEP), strips, STRIP * STEP * layout.weights.bits // 8)),
        "groups": ("U8", (count_of(groups, per_step), strips, per_step // joined, joined * layout.group_bytes)),
        "channels": ("U8", (4 * strips * STRIP,)) if layout.weights.is_fp4 else ("I8", (strips * STRIP,)),
        **({"columns": ("I32", (columns,))} if columns else {}),
    }


def _check_fp4(module: StoredModule, packed: PackedWeight, scheme: Scheme) -> None:
    weight = layouts.unpack(packed)
    with module.blame("channels"):
        if weight.global_scale is not None:
            fp4.checked_global_scale(weight.global_scale.abs(), module.n, "the global scale")
    with module.blame("groups"):
        fp4.checked_scales(weight.scales, scheme.weights)
        within_float32(weight)
    # Which covers the padding, where a NaN would reach every output.
    for suffix, tiled in zip(("groups", "channels"), fp4_tiling.tile_scales(weight, scheme.weights), strict=True):
        if not torch.equal(getattr(packed, suffix), tiled):
            raise module.error(suffix, "is not what packing its scales gives")


def _check_values(module: StoredModule, packed: PackedWeight, scheme: Scheme) -> None:
    """All that the kernels take on trust, padding included."""
    layout = packed.layout
    scales, zeros = layouts.unpack_groups(packed)
    if not all(part.isfinite().all() for part in (scales, zeros) if part is not None):
        raise module.error("groups", "holds scales or zeros that are NaN or infinite")
    if zeros is not None and layout.zeros is Number.INT4 and not layouts.are_narrow(zeros):
        raise module.error("groups", "holds zeros beyond -8..8, though the header says otherwise")
    if layout.tiled and packed.channels is not None:
        with module.blame("groups"):
            exponents = tiling.channel_exponents(scales, zeros, layout.weights.bits)
        if not torch.equal(packed.channels[: layout.n], exponents[: layout.n]):
            raise module.error("channels", "does not agree with the scales")
    elif packed.channels is not None and not packed.channels.view(torch.float32).isfinite().all():
        raise module.error("channels", "holds NaN or infinity")
    if layout.weights is Number.E4M3:
        with module.blame("codes"):
            require_no_nan(packed.codes)
    if packed.columns is not None:
        expected = torch.arange(layout.k - len(packed.columns), layout.k, dtype=torch.int32, device=CPU).clamp(min=-1)
        if not torch.equal(packed.columns.sort().values.cpu(), expected):
            raise module.error("columns", "does not name each column once")
    if static := packed.static_range():
        with module.blame("input_range"):
            checked_range(*static, scheme)
            if bool(static.zero) != layout.asymmetric:
                raise ValueError("the header disagrees about its zero point")
