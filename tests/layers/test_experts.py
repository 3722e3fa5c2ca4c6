import copy
import math

import pytest
import torch

from expert_blocks import ACTIVATIONS, Block, random_expert
from qlinear import QuantExperts
from qlinear.weight import QuantizedWeight

BF16, FP16 = torch.bfloat16, torch.float16
GPT_OSS = {"order": "interleaved", "limit": 0.7, "alpha": 1.702, "offset": 1.0}
GATES = [
    *({"activation": name} for name in ACTIVATIONS),
    GPT_OSS,
    {"order": "ungated", "activation": "relu2"},
    {"weighs_inputs": True},
]


@pytest.mark.parametrize(("count", "hidden", "inner"), [(6, 256, 128), (5, 203, 77)])
def test_every_scheme_at_any_count_of_tokens(device, dtype, scheme, count, hidden, inner):
    block = Block.random(scheme, count, hidden, inner, device, bias=dtype)
    for tokens, top_k in ((0, 2), (1, 1), (3, 4), (70, 3), (900, 2)):
        block.check(*block.routing(tokens, top_k, dtype), label=tokens)


@pytest.mark.parametrize("gate", GATES, ids=str)
@pytest.mark.parametrize("inner", [136, 67])
def test_every_gate(device, gate, inner):
    block = Block.random("w4a16", 4, 1100, inner, device, gate, bias=torch.float32)
    block.check(*block.routing(9, 2, FP16))


@pytest.mark.parametrize("scheme", ["w4a16-asym", "w8a16", "w4a8-fp8", "w4a8-int8"])
@pytest.mark.parametrize("group_size", [32, 64, 128])
def test_zero_points_and_small_groups(device, scheme, group_size):
    block = Block.random(scheme.removesuffix("-asym"), 4, 200, 150, device, zeros=True, group_size=group_size)
    for tokens in (2, 700):
        block.check(*block.routing(tokens, 2))


@pytest.mark.gpu
def test_every_kernel_takes_routed_tiles(scheme):
    """Enough tiles that an SM takes several, of experts with no token, a few, and more than one tile's."""
    block = Block.random(scheme, 40, 1104, 360, "cuda", bias=BF16)
    x, index, factors = block.routing(400, 3)
    index[:, 0], index[:250, 1], index[index % 7 == 3] = 39, 38, -1
    index[:130, 2] = 1
    expected = block.expected(x, index, factors)
    for names in block.every_kernel():
        block.check(x, index, factors, names, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("gate", [{}, *GATES[4:]], ids=str)
def test_few_pairs_take_two_launches(scheme, gate):
    block = Block.random(scheme, 12, 1096, 152, "cuda", gate, bias=FP16)
    block.layer._most_direct_pairs = 100
    for tokens, top_k, dtype in ((1, 1, BF16), (1, 6, FP16), (5, 16, BF16), (2, 17, BF16)):
        x, index, factors = block.routing(tokens, top_k, dtype)
        index[:, 2::3], factors[:, 2::3] = 12, math.nan
        block.check(x, index, factors, label=(tokens, top_k))


@pytest.mark.parametrize("scheme", ["w4a16", "fp8-block", "fp8-tensor"])
@pytest.mark.parametrize("index_type", [torch.int32, torch.int64])
def test_lopsided_and_absent_routes(device, scheme, index_type):
    block = Block.random(scheme, 5, 136, 72, device, bias=BF16)
    x, index, factors = block.routing(300, 2)
    index = index.to(index_type)
    block.check(x, torch.full_like(index, 4), factors.to(BF16))
    absent = torch.tensor([-1, 5, 2**31 - 1, -(2**31), 2**32 if index_type == torch.int64 else 6], device=device)
    index[::2, 0], factors[::2, 0] = absent.repeat(30).to(index_type), math.nan  # whose weight counts for nothing
    block.check(x, index, factors)
    assert not block.layer(x, torch.full_like(index, 5), factors).any()


@pytest.mark.parametrize("count", [1, 1024])
def test_the_fewest_and_the_most_experts(device, count):
    block = Block.random("w4a16", count, 64, 32, device)
    for tokens, top_k in ((1, 1), (150, 11)):
        x, index, factors = block.routing(tokens, top_k)
        index[0, 0] = count - 1
        block.check(x, index, factors)


def test_a_nan_reaches_only_its_own_token(device, scheme):
    block = Block.random(scheme, 3, 128, 64, device)
    x, index, factors = block.routing(20, 2)
    x[7, 5] = math.nan
    assert block.layer(x, index, factors).isnan().any(1).nonzero().flatten().tolist() == [7]


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [2, 1500])
def test_graphs_follow_the_routing_and_the_bits_never_vary(scheme, tokens):
    block = Block.random(scheme, 16, 512, 256, "cuda")
    inputs = block.routing(tokens, 4)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # in which waiting for the device is an error
        y = block.layer(*inputs)
    for _ in range(3):
        for target, source in zip(inputs, block.routing(tokens, 4), strict=True):
            target.copy_(source)
        graph.replay()
        assert torch.equal(y, block.check(*inputs))


def test_it_compiles_without_a_break(device):
    block = Block.random("w4a8-int8", 4, 128, 64, device, bias=BF16)
    compiled = torch.compile(block.layer, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    for tokens in (3, 50, 200):
        inputs = block.routing(tokens, 2)
        assert torch.equal(compiled(*inputs), block.layer(*inputs))


def test_it_is_moved_copied_and_restored_whole(device):
    block, other = (Block.random("fp8-block", 3, 136, 72, "cpu", bias=BF16) for _ in range(2))
    inputs = [one.to(device) for one in block.routing(5, 2)]
    moved = copy.deepcopy(block.layer).to(device)
    other.layer.to(device).load_state_dict(moved.state_dict())
    block.weights, block.biases = ([one.to(device) for one in side] for side in (block.weights, block.biases))
    block.layer = copy.deepcopy(moved)
    assert torch.equal(other.layer(*inputs), block.check(*inputs))


@pytest.mark.filterwarnings("ignore:qlinear.*slow PyTorch reference")
def test_float32_and_strided_inputs(device):
    block = Block.random("w4a16", 3, 128, 64, device)
    x, index, factors = block.routing(6, 4, torch.float32)
    assert torch.allclose(block.layer(x, index, factors).double(), block.expected(x, index, factors), atol=1e-4)
    block.check(x.to(BF16).T.contiguous().T, index[:, ::2], factors.double()[:, ::2])


def test_bad_experts_are_refused_by_name():
    (up, _), (down, _), (odd, _) = (
        random_expert("w4a16", *shape, "cpu") for shape in ((64, 200), (200, 32), (62, 200))
    )
    for (ups, downs), keywords, cause in (
        (([up, up], [down]), {}, "the same 1 to 1024 experts, not 2 and 1"),
        (([up] * 1025, [down] * 1025), {}, "1 to 1024"),
        (([up, odd], [down] * 2), {}, r"gate_up\[1\]: it has values of \[62, 200\]"),
        (([odd], [down]), {}, r"gate_up must be \[64, 200\]"),
        (([up], [down]), {"order": "ungated"}, r"gate_up must be \[32, 200\]"),
        (([up], [down]), {"down_bias": torch.zeros(200)}, r"down_bias must be \[1, 200\]"),
        (([up], [down]), {"activation": "swish"}, "activation must be one of silu"),
        (([up], [down]), {"activation": "gelu", "alpha": 2}, "alpha is only for silu"),
        (([QuantizedWeight(*up, None, None, 100)], [down]), {}, "blocks of 1 x 100 are not those of w4a16"),
    ):
        with pytest.raises(ValueError, match=cause):
            QuantExperts.from_quantized(ups, downs, **keywords)


def test_bad_calls_are_refused():
    block = Block.random("w4a16", 3, 128, 64, "cpu")
    x, index, factors = block.routing(4, 2)
    for arguments in ((x[None], index, factors), (x, index[:3], factors[:3]), (x, index, factors[:, :1])):
        with pytest.raises(ValueError, match=r"must be \[tokens, 128\]"):
            block.layer(*arguments)
    with pytest.raises(TypeError, match="int32 or int64"):
        block.layer(x, factors, index)
