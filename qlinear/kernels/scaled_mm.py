"""scaled_mm: the FP8 kernels for operands that are quantized already."""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor

from qlinear.kernels import ops, plan
from qlinear.kernels.catalog import Gpu, shape_of
from qlinear.kernels.families import FAMILIES, Shape
from qlinear.kernels.heuristic import choose_kernels
from qlinear.kernels.layout import SCOPES, Layout, aligned_rows
from qlinear.kernels.tiling import STEP
from qlinear.number_types import FLOAT_TYPES, Number
from qlinear.scheme import ALL, count_of
from qlinear.weight import QuantizedWeight, require_type


def scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    block_a: tuple[int, int] = (1, 128),
    block_b: tuple[int, int] = (128, 128),
    bias: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """(a * scale_a) @ (b * scale_b).T + bias, summed in float32. It passes no gradients.

    Args:
        a: float8_e4m3fn [M, K].
        b: float8_e4m3fn [N, K].
        scale_a: [row blocks, column blocks] of a. The last block of either dimension may be short.
        scale_b: the same for b.
        block_a: the (rows, columns) that share a scale, with -1 for all. Rows are any number; columns are 128 or all.
        block_b: the same for b.
        bias: [N].
        out_dtype: bfloat16, float16 or float32.
    """
    tensors = {"a": a, "b": b, "scale_a": scale_a, "scale_b": scale_b} | ({} if bias is None else {"bias": bias})
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a torch.Tensor, not {type(tensor).__name__}")
        if tensor.device != a.device:
            raise ValueError(f"{name} is on {tensor.device} but a is on {a.device}")
        if name in ("a", "b"):
            require_type(tensor, Number.E4M3, name)
        elif not tensor.is_floating_point() or tensor.dtype == torch.float64:
            raise TypeError(f"{name} must be float32 or a narrower float, not {tensor.dtype}")
    if a.ndim != 2 or b.ndim != 2 or a.shape[1] != b.shape[1] or b.numel() == 0:
        raise ValueError(f"a must be [M, K] and b a non-empty [N, K], not {list(a.shape)} and {list(b.shape)}")
    if bias is not None and bias.shape != b.shape[:1]:
        raise ValueError(f"bias must be [{len(b)}], not {list(bias.shape)}")
    if out_dtype not in FLOAT_TYPES:
        raise TypeError(f"out_dtype must be bfloat16, float16 or float32, not {out_dtype}")
    scale_a, scale_b = _checked_scales(a, scale_a, block_a, "a"), _checked_scales(b, scale_b, block_b, "b")
    return _op(a, b, scale_a, scale_b, bias, [*block_a, *block_b], out_dtype)  # type: ignore[no-any-return]


def _checked_scales(operand: Tensor, scales: Tensor, block: tuple[int, int], name: str) -> Tensor:
    if not isinstance(block, tuple | list) or len(block) != 2 or not all(isinstance(size, int) for size in block):
        raise TypeError(f"block_{name} must be (rows, columns), not {block!r}")
    rows, columns = block
    if (rows < 1 and rows != ALL) or (columns not in (STEP, ALL) and columns < operand.shape[1]):
        raise ValueError(f"block_{name} must be positive rows by 128 columns, with -1 for all of either, not {block}")
    shape = tuple(map(count_of, operand.shape, block))
    as_vector = scales.ndim < 2 and shape[1] == 1 and scales.numel() == shape[0]
    if scales.shape != shape and not as_vector:
        raise ValueError(
            f"scale_{name} must be {list(shape)} for {name} of {list(operand.shape)} in blocks of {tuple(block)}, "
            f"not {list(scales.shape)}"
        )
    return scales.reshape(shape)


def _scaled_mm(a: Tensor, b: Tensor, *arguments: Any) -> Tensor:
    scale_a, scale_b, bias, blocks, out_dtype = arguments
    (n, k), sizes = b.shape, (*a.shape, *b.shape)
    blocks = [max(1, length) if size == ALL else size for size, length in zip(blocks, sizes, strict=True)]
    scale_a, scale_b = scale_a.float().contiguous(), scale_b.float().contiguous()
    if bias is not None:
        bias = bias.contiguous() if bias.dtype in FLOAT_TYPES else bias.float().contiguous()
    if a.is_cuda and ops.describe_gpu(a.device.index).hopper:
        operands = (aligned_rows(a), aligned_rows(b), scale_a, scale_b, bias)
        return ops.call(ops.planned_scaled_mm, *operands, blocks, out_dtype, _plan(a.device.index, n, k, *blocks[2:]))

    if not a.is_cpu:
        warnings.warn(
            "qlinear: scaled_mm has kernels only for Hopper GPUs, and runs here on the slow PyTorch reference. "
            "QuantLinear runs FP8 weights on fused kernels on any supported GPU.",
            stacklevel=1,
        )
    left = QuantizedWeight(a, scale_a, None, None, blocks[1], blocks[0]).dequantize()
    right = QuantizedWeight(b, scale_b, None, None, blocks[3], blocks[2]).dequantize()
    with torch.autocast(a.device.type, enabled=False):
        return torch.nn.functional.linear(left, right, None if bias is None else bias.float()).to(out_dtype)


# An op of its own, so that torch.compile leaves the planning to run time.
_op = torch.library.custom_op("qlinear::scaled_mm", _scaled_mm, mutates_args=(), schema=f"({ops.OPERANDS}) -> Tensor")
_op.register_fake(lambda a, b, *arguments: a.new_empty(a.shape[0], b.shape[0], dtype=arguments[-1]))


@functools.lru_cache(maxsize=1024)
def _plan(device: int, n: int, k: int, block_rows: int, block_columns: int) -> str:
    gpu = ops.describe_gpu(device)
    return plan.encode(choose_kernels(gpu, operand_shape(gpu, n, k, block_rows, block_columns)))


def operand_shape(gpu: Gpu, n: int, k: int, block_rows: int, block_columns: int) -> Shape:
    """That of an FP8 layer, for the kernels that read 8-bit x, and with no quantizer before them."""
    e4m3, groups = Number.E4M3.stored, max(block_columns, STEP)
    shape = shape_of(Layout(n, k, e4m3, 0, block_rows, groups, 0, 0, e4m3, SCOPES.index("token"), 0), k, gpu)
    instances = tuple(one for one in shape.instances if FAMILIES[one.family].x_bytes == STEP)
    return shape._replace(instances=instances, quantizes_to=None)
