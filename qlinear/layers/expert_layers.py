"""From the arguments of `QuantExperts.from_quantized` to each expert's layers, or to an error that names the expert."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from qlinear.kernels.experts import MOST_EXPERTS
from qlinear.kernels.layout import pack
from qlinear.layers.linear import QuantLinear
from qlinear.number_types import Number
from qlinear.plain import per_row
from qlinear.scheme import ALL, Scheme
from qlinear.weight import QuantizedWeight, checked_weight, real_tensor

Expert = QuantizedWeight | Sequence[Tensor]  # (values, scales), and then any zeros or global scale


def layers_from_quantized(
    gate_up: Sequence[Expert],
    down: Sequence[Expert],
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    order: str,
    scheme: Scheme,
) -> dict[str, QuantLinear]:
    if not 0 < len(gate_up) == len(down) <= MOST_EXPERTS:
        counts = f"{len(gate_up)} and {len(down)}"
        raise ValueError(f"gate_up and down must list the same 1 to {MOST_EXPERTS} experts, not {counts}")
    ups, downs = _checked(gate_up, "gate_up", scheme), _checked(down, "down", scheme)
    (hidden, inner), device = downs[0].values.shape, ups[0].values.device
    orders = {
        "halves": {"gate_proj": slice(0, inner), "up_proj": slice(inner, None)},
        "interleaved": {"gate_proj": slice(0, None, 2), "up_proj": slice(1, None, 2)},
        "ungated": {"up_proj": slice(None)},
    }
    if order not in orders:
        raise ValueError(f"order must be one of {', '.join(orders)}, not {order!r}")
    if (found := list(ups[0].values.shape)) != (wanted := [inner * len(orders[order]), hidden]):
        raise ValueError(f"with down of {[hidden, inner]} and {order=}, gate_up must be {wanted}, not {found}")

    layers = {}
    for weights, bias, bias_name, parts in (
        (ups, gate_up_bias, "gate_up_bias", orders[order]),
        (downs, down_bias, "down_bias", {"down_proj": slice(None)}),
    ):
        shape = [len(weights), len(weights[0].values)]
        if bias is not None and list(real_tensor(bias, bias_name).shape) != shape:
            raise ValueError(f"{bias_name} must be {shape}, not {list(bias.shape)}")
        for index, weight in enumerate(weights):
            for name, rows in parts.items():
                part, own = _rows_of(weight, scheme, rows, len(parts)), None if bias is None else bias[index, rows]
                layer = QuantLinear(pack(part, scheme), scheme, own, weight.float_dtype)
                layers[f"{index}.{name}"] = layer if layer.codes.device == device else layer.to(device)
    return layers


def _rows_of(weight: QuantizedWeight, scheme: Scheme, rows: slice, parts: int) -> QuantizedWeight:
    """One of `parts` equal shares. Blocks that span two of them become a scale for each row."""
    if scheme.block_rows == weight.block_rows == 1:
        return weight.rows(rows)
    values = weight.values[rows]
    if parts == 1 or len(weight.scales) == 1:
        return replace(weight, values=values, block_rows=len(values) if scheme.block_rows == ALL else weight.block_rows)
    if rows.step or len(values) % weight.block_rows:
        weight = per_row(weight)
    blocks = rows if rows.step else slice(rows.start // weight.block_rows, rows.stop and rows.stop // weight.block_rows)
    zeros = None if weight.zeros is None else weight.zeros[blocks]
    return replace(weight, values=values, scales=weight.scales[blocks], zeros=zeros)


def _checked(given: Sequence[Expert], name: str, scheme: Scheme) -> list[QuantizedWeight]:
    weights: list[QuantizedWeight] = []
    for index, expert in enumerate(given):
        try:
            weight = _as_weight(expert, scheme)
            if weights and _kind(weight) != _kind(weights[0]):
                raise ValueError(f"it has {_kind(weight)}, but the first expert has {_kind(weights[0])}")
        except (TypeError, ValueError) as error:
            raise type(error)(f"{name}[{index}]: {error}") from None
        weights.append(weight)
    return weights


def _as_weight(expert: Expert, scheme: Scheme) -> QuantizedWeight:
    if not isinstance(expert, QuantizedWeight):
        if isinstance(expert, Tensor) or len(expert) not in (2, 3):
            raise TypeError(
                "an expert must be (values, scales) or (values, scales, zeros), or nvfp4's global scale last"
            )
        third = expert[2] if len(expert) == 3 else None
        zeros, global_scale = (None, third) if scheme.weights is Number.NVFP4 else (third, None)
        return checked_weight(expert[0], expert[1], zeros, None, scheme, global_scale)
    weight = checked_weight(expert.values, expert.scales, expert.zeros, expert.g_idx, scheme, expert.global_scale)
    sizes = zip((weight.block_rows, weight.group_size), (expert.block_rows, expert.group_size), strict=True)
    if any(ours != theirs and count > 1 for (ours, theirs), count in zip(sizes, expert.scales.shape, strict=True)):
        raise ValueError(f"its blocks of {expert.block_rows} x {expert.group_size} are not those of {scheme}")
    return weight


def _kind(weight: QuantizedWeight) -> str:
    zeros = "no" if weight.zeros is None else "integer" if not weight.zeros.is_floating_point() else weight.zeros.dtype
    values, scales = weight.values, weight.scales
    sizes = f"values of {list(values.shape)} on {values.device}, {scales.dtype} scales of {list(scales.shape)}"
    return f"{sizes} and {zeros} zeros"
