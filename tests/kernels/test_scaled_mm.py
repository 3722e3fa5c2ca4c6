import itertools

import pytest
import torch

from helpers import E4M3, check_product
from qlinear import scaled_mm
from qlinear.kernels import ops, plan
from qlinear.kernels.catalog import usable_kernels
from qlinear.kernels.scaled_mm import operand_shape

BLOCKS = {"tensor": (-1, -1), "row": (1, -1), "block": (128, 128), "group": (1, 128), "odd group": (48, 128)}
# FP8 tensor cores keep about 14 bits within a step, so a float32 result is held to fp16's precision.
UNITS = {torch.float32: 2**-11}


def operand(rows, k, block, device):
    """Codes, scales, and what they are worth in float64."""
    values = (torch.randn(rows, k, device=device) * 50).to(E4M3)
    height, width = (max(1, length) if size == -1 else size for size, length in zip(block, (rows, k), strict=True))
    row, column = torch.arange(rows, device=device) // height, torch.arange(k, device=device) // width
    scales = torch.randn(1 if block[0] == -1 else -(-rows // height), -(-k // width), device=device) / 64
    return values, scales, values.double() * scales.double()[row][:, column]


@pytest.fixture
def hopper():
    if not ops.describe_gpu(0).hopper:
        pytest.skip("needs a Hopper GPU")


pytestmark = pytest.mark.filterwarnings("ignore:.*only for Hopper")


@pytest.mark.parametrize(("block_a", "block_b"), list(itertools.product(BLOCKS, BLOCKS)))
def test_every_pair_of_granularities(device, block_a, block_b):
    for m, n, k in [(0, 16, 128), (1, 1, 5), (5, 200, 576), (300, 136, 200)]:
        a, scale_a, left = operand(m, k, BLOCKS[block_a], device)
        b, scale_b, right = operand(n, k, BLOCKS[block_b], device)
        bias = torch.randn(n, device=device, dtype=torch.float16)
        y = scaled_mm(a, b, scale_a, scale_b, BLOCKS[block_a], BLOCKS[block_b], bias, torch.float16)
        check_product(y, left, right, bias.double(), (m, n, k))


@pytest.mark.gpu
@pytest.mark.parametrize("out_dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("block_a", "block_b"), [("group", "block"), ("row", "block"), ("odd group", "row"), ("tensor", "group")]
)
def test_every_kernel(hopper, monkeypatch, out_dtype, block_a, block_b):
    (m, n, k), blocks = (300, 264, 1100), (BLOCKS[block_a], BLOCKS[block_b])
    (a, scale_a, left), (b, scale_b, right) = operand(m, k, blocks[0], "cuda"), operand(n, k, blocks[1], "cuda")
    gpu = ops.describe_gpu(0)
    sizes = (length if size == -1 else size for size, length in zip(blocks[1], (n, k), strict=True))
    for kernel in usable_kernels(gpu, operand_shape(gpu, n, k, *sizes)).values():
        monkeypatch.setattr("qlinear.kernels.scaled_mm._plan", lambda *_, kernel=kernel: plan.encode([(1, kernel)]))
        y = scaled_mm(a, b, scale_a, scale_b, *blocks, out_dtype=out_dtype)
        assert y.dtype == out_dtype
        check_product(y, left, right, 0, kernel.name, UNITS.get(out_dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("m", [4, 64, 1024])
@pytest.mark.parametrize(("block_a", "block_b"), [("tensor", "tensor"), ("row", "row"), ("group", "block")])
def test_agrees_with_torch(hopper, m, block_a, block_b):
    (a, scale_a, left), (b, scale_b, right) = (
        operand(m, 2048, BLOCKS[block_a], "cuda"),
        operand(512, 2048, BLOCKS[block_b], "cuda"),
    )
    column_major = scale_a.T.contiguous().T if block_a == "group" else scale_a
    theirs = torch._scaled_mm(a, b.T, column_major, scale_b.T, out_dtype=torch.bfloat16)
    ours = scaled_mm(a, b, column_major, scale_b, BLOCKS[block_a], BLOCKS[block_b])
    terms = (left.square() @ right.square().T).sqrt()
    assert ((ours.double() - theirs).abs() <= 2**-7 * theirs.abs() + 2**-9 * terms).all()


@pytest.mark.gpu
def test_operands_written_by_the_kernel_just_before(hopper):
    """Unlike a layer's weights, b must not be fetched early: here each product's bytes are the next one's b."""
    a, scales = torch.eye(256, device="cuda").to(E4M3), torch.full((1, 1), 1.0, device="cuda")
    b = torch.randint(0, 64, (2048, 256), dtype=torch.uint8, device="cuda").view(E4M3)

    def chain(between):
        result = b
        for _ in range(6):
            result = scaled_mm(a, result, scales, scales, (-1, -1), (-1, -1)).view(E4M3).view(-1, 256)[:2048]
            between()
        return result.view(torch.uint8)

    chain(torch.cuda.synchronize)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        chained = chain(lambda: None)
    b.view(torch.uint8).random_(64)
    graph.replay()
    assert torch.equal(chained, chain(torch.cuda.synchronize))


def test_strided_operands_and_vector_scales(device):
    a, scale_a, left = operand(40, 257, (1, -1), device)
    b, scale_b, right = operand(24, 256, (-1, -1), device)
    y = scaled_mm(a[:, 1:], b.T.contiguous().T, scale_a[:, 0], scale_b[0, 0], (1, -1), (-1, -1))
    check_product(y, left[:, 1:], right, 0)


def test_compiles_with_dynamic_shapes(device):
    torch.compiler.reset()
    compiled = torch.compile(scaled_mm, fullgraph=True, dynamic=True, backend="aot_eager")
    b, scale_b, _ = operand(256, 384, (128, 128), device)
    for m in (512, 2, 7):
        a, scale_a, _ = operand(m, 384, (1, 128), device)
        assert torch.equal(compiled(a, b, scale_a, scale_b), scaled_mm(a, b, scale_a, scale_b))


A, SCALES = torch.ones(4, 256).to(E4M3), torch.ones(4, 2)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"a": A.to(torch.float8_e5m2)}, TypeError, "e5m2 is not supported"),
        ({"b": A.bfloat16()}, TypeError, "b must be torch.float8_e4m3fn"),
        ({"b": A[:, :128]}, ValueError, r"\[M, K\]"),
        ({"scale_a": SCALES.T}, ValueError, r"scale_a must be \[4, 2\]"),
        ({"scale_b": SCALES}, ValueError, r"scale_b must be \[1, 2\]"),
        ({"scale_a": SCALES.int()}, TypeError, "scale_a must be float32"),
        ({"scale_a": 1.0}, TypeError, "must be a torch.Tensor"),
        ({"scale_a": SCALES.to("meta")}, ValueError, "scale_a is on meta"),
        ({"block_a": (1, 64)}, ValueError, "128 columns"),
        ({"block_a": (0, 128)}, ValueError, "positive rows"),
        ({"block_a": 128}, TypeError, "rows, columns"),
        ({"bias": torch.ones(5)}, ValueError, r"bias must be \[4\]"),
        ({"out_dtype": torch.int32}, TypeError, "out_dtype"),
    ],
)
def test_bad_operands_are_refused_by_cause(change, error, message):
    with pytest.raises(error, match=message):
        scaled_mm(**{"a": A, "b": A, "scale_a": SCALES, "scale_b": SCALES[:1]} | change)
