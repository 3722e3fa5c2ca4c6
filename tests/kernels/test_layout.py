import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from helpers import SCHEMES, make_case
from qlinear import QuantLinear
from qlinear.kernels.layout import pack, unpack
from qlinear.scheme import load_scheme
from qlinear.weight import QuantizedWeight

FLOATS = [torch.bfloat16, torch.float16, torch.float32]


@given(
    n=st.integers(1, 70),
    k=st.integers(1, 600),
    group_size=st.sampled_from([32, 64, 128, 256, 1024]),
    scale_dtype=st.sampled_from(FLOATS),
    zero_dtype=st.sampled_from([None, torch.int8, *FLOATS]),
    scheme=st.sampled_from(["w4a16", "w8a16"]),
    order=st.sampled_from(["plain", "shuffled", "uneven"]),
)
@pytest.mark.filterwarnings("ignore:.*uneven groups")
def test_unpacking_is_exact(n, k, group_size, scale_dtype, zero_dtype, scheme, order):
    groups = -(-k // group_size)
    plain = torch.arange(k) // group_size
    g_idx = {"plain": None, "shuffled": plain[torch.randperm(k)], "uneven": torch.randint(groups, (k,))}[order]
    low, high = (kind := load_scheme(scheme).weights).low, kind.high
    values = torch.randint(low, high + 1, (n, k), dtype=torch.int8)
    scales = torch.randn(n, groups).to(scale_dtype)
    zeros = zero_dtype and (torch.randn(n, groups) * 4).to(zero_dtype)

    back = unpack(pack(QuantizedWeight(values, scales, zeros, g_idx, group_size), load_scheme(scheme)))

    torch.testing.assert_close((back.values, back.scales, back.zeros), (values, scales, zeros), rtol=0, atol=0)
    columns = plain if g_idx is None else g_idx
    centered = values.float() - (0 if zeros is None else zeros.float()[:, columns])
    assert torch.equal(back.dequantize(), centered * scales.float()[:, columns])


def test_every_byte_is_where_the_docs_put_it():
    values = torch.randint(-8, 8, (32, 256), dtype=torch.int8)
    scales = torch.randn(32, 4).half()
    zeros = torch.randint(-8, 8, (32, 4), dtype=torch.int8)
    packed = pack(QuantizedWeight(values, scales, zeros, None, 64), load_scheme("w4a16"))

    codes, stored = packed.codes.tolist(), (values + 8).tolist()
    for channel in range(32):
        for column in range(256):
            lane = 4 * (channel % 16 // 2) + column % 8 // 2
            byte = (
                512 * (column % 128 // 64) + 16 * lane + 4 * (column % 64 // 16) + 2 * (column % 2) + column % 16 // 8
            )
            assert codes[column // 128][channel // 16][byte] >> 4 * (channel % 2) & 15 == stored[channel][column]
    record = packed.groups[1, 1, 0]  # columns 128 to 191 of channels 16 to 31
    assert torch.equal(record[:32].view(torch.float16), scales[16:, 2])
    assert torch.equal(record[32:].view(torch.int8), zeros[16:, 2])


def test_every_int8_code_is_where_the_docs_put_it():
    values = torch.randint(-128, 128, (16, 128), dtype=torch.int8)
    block = QuantLinear.from_quantized(values, torch.ones(16, 1), scheme="w8a16").codes[0, 0].tolist()
    for channel in range(16):
        for column in range(128):
            lane = 4 * (channel // 2) + column % 8 // 2
            within = 4 * (column % 64 // 16) + 2 * (column % 16 // 8) + column % 2
            assert (
                block[1024 * (column // 64) + 512 * (channel % 2) + 16 * lane + within]
                == int(values[channel, column]) + 128
            )


@given(
    n=st.integers(1, 300), k=st.integers(1, 300), scheme=st.sampled_from(list(SCHEMES)), kind=st.sampled_from(FLOATS)
)
def test_every_scheme_dequantizes_exactly(n, k, scheme, kind):
    case = make_case(n, k, "cpu", scale_dtype=kind, scheme=scheme)
    assert torch.equal(case.layer.dequantize(), case.weight.float())


def test_exponents_bound_each_channel_closely():
    case = make_case(40, 256, "cpu", zeros=torch.int8, scales=lambda shape: 10 ** (torch.randn(shape) * 5))
    limits, peaks = 2.0 ** case.layer.channels[:40].double(), case.weight.abs().amax(1)
    assert (peaks < limits).all() and (limits < 4 * peaks).all()


@pytest.mark.parametrize("zeros", [None, torch.int8, torch.bfloat16], ids=str)
@pytest.mark.parametrize("group_size", [32, 128, -1])
def test_a_layer_holds_little_more_than_its_codes_scales_and_zeros(group_size, zeros):
    n, k = 1024, 4096
    layer = make_case(n, k, "cpu", group_size, zeros=zeros).layer
    groups = n if group_size == -1 else n * k // group_size
    needed = n * k // 2 + groups * (2 + (zeros.itemsize if zeros else 0))
    held = [*layer.buffers(), *layer.parameters(), *(value for value in vars(layer).values() if torch.is_tensor(value))]
    assert sum(tensor.untyped_storage().nbytes() for tensor in held) <= 1.001 * needed


def test_halves_of_an_act_order_layer_sum_to_the_whole(device):
    values = torch.randint(-8, 8, (32, 512), dtype=torch.int8, device=device)
    scales = torch.tensor([1.0, 2, 4, 8], device=device).expand(32, 4)
    g_idx = torch.randperm(512, device=device) // 128
    x = torch.randint(-1, 2, (3, 512), device=device).half() * (torch.rand(512, device=device) < 0.1)
    with pytest.warns(UserWarning, match="uneven groups"):
        halves = [
            QuantLinear.from_quantized(values[:, part], scales, g_idx=g_idx[part])(x[:, part])
            for part in (slice(256), slice(256, None))
        ]
    assert torch.equal(sum(halves).float(), x.float() @ (values * scales[:, g_idx]).T)
