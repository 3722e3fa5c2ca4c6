"""The steps between a decoder's layers, against their formulas in float64."""

import pytest
import torch
from torch.nn import functional

from qlinear.kernels import decoder


def assert_rounded(found, exact, slack=1):
    """Within one rounding of each value, and a little of its row's size for float32 sums."""
    eps = torch.finfo(found.dtype).eps
    assert found.shape == exact.shape
    assert (
        (found - exact).abs() <= eps * slack * (0.51 * exact.abs() + 0.01 * exact.abs().amax(-1, True)) + 1e-7
    ).all()


def rotated(x, cos, sin):
    x, width = x.double().clone(), cos.shape[-1]
    low, high = x[..., :width].chunk(2, -1)
    x[..., :width] = x[..., :width] * cos + torch.cat([-high, low], -1) * sin
    return x


LAYOUTS = {
    "dense": lambda make, width: make(5, width),
    "vector": lambda make, width: make(width),
    "heads": lambda make, width: make(2, 3, 7 * width)[..., width:].unflatten(-1, (6, width)).transpose(1, 2),
    "unaligned": lambda make, width: make(2, 3, width + 3)[..., 1:-2],
    "turned": lambda make, width: make(width, 3).T,
    "many": lambda make, width: make(70, 2**15 // width, width),
}


@pytest.fixture
def make(device, dtype):
    return lambda *shape: torch.randn(shape, device=device).to(dtype)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("width", [8, 256, 264, 4096, 5120, 16384])
def test_norm(make, layout, width):
    x, residual = LAYOUTS[layout](make, width) * 30, LAYOUTS[layout](make, width)
    for weight, offset in ((make(width), 0.0), (make(width).float() / 3, 1.0), (None, 1.0)):
        total, both = decoder.add_and_norm(residual, x, weight, offset, 0.5)
        assert torch.equal(total, x + residual)
        for source, y in ((residual, decoder.norm(residual, weight, offset, 0.5)), (total, both)):
            exact = functional.rms_norm(source.double(), [width], eps=0.5)
            assert_rounded(y, exact * (offset if weight is None else weight.double() + offset))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh"])
def test_gate(make, layout, activation):
    gates, ups = LAYOUTS[layout](make, 400).chunk(2, -1)
    wide = gates.double()
    exact = (
        functional.silu(wide) if activation == "silu" else functional.gelu(wide, approximate=activation[5:] or "none")
    )
    assert_rounded(decoder.gate(gates, ups, activation), exact * ups)


@pytest.mark.parametrize(("width", "turned"), [(16, 16), (128, 128), (104, 48)])
@pytest.mark.parametrize("batch", [1, 2])
def test_rotation(make, width, turned, batch):
    x, cos, sin = LAYOUTS["heads"](make, width), make(batch, 1, 3, turned), make(batch, 1, 3, turned)
    assert_rounded(decoder.rotate(x, cos, sin), rotated(x, cos, sin))


def exact_attention(queries, keys, values, mask, scale, cap, sinks):
    keys, values = (one.double().repeat_interleave(queries.shape[1] // one.shape[1], 1) for one in (keys, values))
    scores = queries.double() @ keys.mT * scale
    scores = cap * torch.tanh(scores / cap) if cap else scores
    scores = scores + mask
    if sinks is not None:
        scores = torch.cat([scores, sinks.double()[:, None, None].expand(len(scores), -1, 1, 1)], -1)
    return (scores.softmax(-1)[..., : keys.shape[2]] @ values).transpose(1, 2)


@pytest.mark.parametrize(
    ("batch", "heads", "shared", "slots", "widths", "options"),
    [
        (1, 32, 8, 256, (128, 128), "rotates"),
        (3, 4, 4, 37, (32, 32), "rotates sinks finite"),
        (2, 20, 2, 1536, (64, 64), "sinks"),
        (1, 6, 2, 9000, (256, 256), "rotates caps finite"),
        (1, 2, 1, 20000, (64, 64), "rotates"),
        (2, 3, 3, 600, (192, 128), "by-head"),
        (2, 7, 1, 513, (96, 96), "rotates"),
        (34, 8, 8, 300, (80, 104), "caps"),
        (1, 1, 1, 1, (8, 8), ""),
    ],
)
def test_attention(make, device, dtype, batch, heads, shared, slots, widths, options):
    queries = make(batch, 1, heads + 2, widths[0])[:, :, 2:].transpose(1, 2)
    sinks, cap = make(heads) + 3 if "sinks" in options else None, 4.0 * ("caps" in options)
    rotation = (
        (make(batch, 1, 1, widths[0] // 32 * 16), make(1, 1, 1, widths[0] // 32 * 16)) if "rotates" in options else None
    )
    for slot in (None, *sorted({0, min(15, slots - 1), min(16, slots - 1), slots // 2, slots - 1})):
        keys, values = (make(batch, shared, slots + 3, width)[:, :, :slots] for width in widths)
        seen = slots if slot is None else slot + 1
        mask = torch.rand(batch, heads if "by-head" in options else 1, 1, slots, device=device) < 0.8
        mask[0, ..., : seen // 2], mask[..., seen - 1] = False, True
        mask = make(*mask.shape).masked_fill(~mask, torch.finfo(dtype).min if "finite" in options else -torch.inf)
        new, expected = None, [keys.clone(), values.clone()]
        if slot is not None:
            keys[:, :, slot:], values[:, :, slot:] = torch.nan, torch.nan
            new = *(make(batch, shared, 1, width) for width in widths), torch.tensor(slot, device=device)

        decoder.attend(queries, *expected, mask, 0.2, cap, sinks)  # after which a call may read early
        found = decoder.attend(queries, keys, values, mask, 0.2, cap, sinks, new, rotation, is_early=slot == 16)
        if slot is not None:
            assert_rounded(keys[:, :, slot : slot + 1], rotated(new[0], *rotation) if rotation else new[0].double())
            assert torch.equal(values[:, :, slot : slot + 1], new[1])
            for now, before in zip((keys, values), expected, strict=True):
                assert torch.equal(now[:, :, :slot], before[:, :, :slot]) and now[:, :, seen:].isnan().all()
        own = decoder.rotate(queries, *rotation) if rotation else queries
        exact = exact_attention(own, keys[:, :, :seen], values[:, :, :seen], mask[..., :seen], 0.2, cap, sinks)
        # As in flash attention, the weights are rounded too.
        assert ((found - exact).abs() <= 1.5 * torch.finfo(dtype).eps * exact.abs().amax(-1, True) + 1e-7).all(), slot


def test_a_row_that_sees_nothing_gets_zeros_and_a_nan_comes_through(make):
    queries, keys, values = make(2, 4, 1, 64), make(2, 2, 600, 64), make(2, 2, 600, 64)
    mask = make(2, 1, 1, 600)
    mask[0], keys[1, 1, 300, 5] = -torch.inf, torch.nan
    found = decoder.attend(queries, keys, values, mask, 0.1, 0.0, None)[:, 0]
    assert (found[0] == 0).all() and found[1, :2].isfinite().all() and found[1, 2:].isnan().all()


@pytest.mark.gpu
def test_tensors_that_do_not_fit_are_refused():
    x, mask = torch.ones(2, 4, 1, 32, device="cuda", dtype=torch.float16), torch.ones(1, 1, 1, 1, device="cuda").half()
    for call, cause in [
        (lambda: decoder.norm(x, x[0, 0, 0, :8], 0.0, 1.0), "weight should hold"),
        (lambda: decoder.norm(x[..., :12], None, 1.0, 1.0), "whole pieces"),
        (lambda: decoder.gate(x, x[:, :3], "silu"), "broadcast"),
        (lambda: decoder.gate(x, x.cpu(), "silu"), "one GPU"),
        (lambda: decoder.rotate(x, x[..., :8], x[..., :8]), "multiple of 16"),
        (lambda: decoder.attend(x, x[:, :3], x[:, :3], mask, 1.0, 0.0, None), "whole groups of heads"),
        (lambda: decoder.attend(x, x, x, mask.expand(1, 1, 1, 2).contiguous(), 1.0, 0.0, None), "one length"),
    ]:
        with pytest.raises(RuntimeError, match=cause):
            call()
