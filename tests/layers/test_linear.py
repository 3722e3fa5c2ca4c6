import copy
import dataclasses
import io
import warnings

import pytest
import torch
from torch import nn

from helpers import E4M3, make_case
from qlinear import QuantLinear
from qlinear.kernels import ops
from qlinear.scheme import load_scheme

VALUES = torch.randint(-8, 8, (16, 256), dtype=torch.int8, generator=torch.Generator().manual_seed(0))
SCALES = torch.ones(16, 2)
BF16 = torch.bfloat16


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"values": VALUES.view(torch.int32)}, TypeError, "packed.*from_quantized takes one signed code"),
        ({"values": VALUES.view(torch.uint8)}, TypeError, "packed.*from_quantized takes one signed code"),
        ({"values": VALUES[:, ::2] & 15 | VALUES[:, 1::2] << 4}, ValueError, "packed.*from_quantized"),
        ({"values": VALUES + 8}, ValueError, "span 0..15.*subtract 8"),
        ({"values": VALUES.float()}, TypeError, "from_float"),
        ({"values": VALUES.numpy()}, TypeError, "values must be a torch.Tensor"),
        ({"values": VALUES.to("meta")}, ValueError, "meta device"),
        ({"values": VALUES[0]}, ValueError, r"\[N, K\]"),
        ({"values": VALUES[:0]}, ValueError, "non-empty"),
        ({"scales": SCALES.T}, ValueError, r"\[16, 2\].*Transpose"),
        ({"scales": SCALES[:, :1]}, ValueError, "-1: per channel"),
        ({"scales": SCALES.int()}, TypeError, "scales must be a float"),
        ({"scales": SCALES * torch.nan}, ValueError, "NaN or infinity in scales"),
        ({"scales": SCALES * 1e37}, ValueError, "the limit is"),
        ({"zeros": torch.zeros(16, 1)}, ValueError, "shaped like scales"),
        ({"zeros": SCALES.byte()}, TypeError, "zeros must be signed"),
        ({"zeros": SCALES.int() * 0x77777777}, ValueError, "unpacked"),
        ({"zeros": SCALES * torch.inf}, ValueError, "NaN or infinity in zeros"),
        ({"scheme": "w4a16-asym"}, ValueError, "needs zeros"),
        ({"bias": torch.zeros(15)}, ValueError, r"bias must be \[16\]"),
        ({"bias": torch.zeros(16).int()}, TypeError, "bias must be a float"),
        ({"g_idx": torch.zeros(255).int()}, ValueError, "each column"),
        ({"g_idx": torch.full((256,), 2)}, ValueError, "scales have 2 groups"),
        ({"g_idx": torch.full((256,), -1)}, ValueError, "scales have 2 groups"),
        ({"g_idx": torch.zeros(256)}, TypeError, "integer"),
        ({"scheme": "w3a16"}, ValueError, "the presets are .*w4a16, w4a16-asym"),
        ({"group_size": 48}, ValueError, "group_size must be"),
        ({"group_size": 0}, ValueError, "group_size must be"),
        ({"group_size": 64.0}, TypeError, "group_size must be an int"),
        ({"scheme": "fp8-block"}, TypeError, "must be torch.float8_e4m3fn"),
        ({"scheme": "fp8-block", "values": VALUES.to(torch.float8_e5m2)}, TypeError, "e5m2 is not supported"),
        ({"scheme": "fp8-block", "values": (VALUES * torch.nan).to(E4M3)}, ValueError, "NaN in values"),
        ({"scheme": "fp8-block", "values": VALUES.to(E4M3), "scales": SCALES[:2]}, ValueError, r"must be \[1, 2\]"),
        ({"scheme": "fp8-block", "group_size": 64}, ValueError, "128 or -1"),
        ({"values": VALUES.to(E4M3)}, TypeError, "fp8 schemes"),
        ({"scheme": "w8a8-int8", "zeros": SCALES.int()}, ValueError, "neither zeros nor g_idx"),
        ({"scheme": "w4a8-fp8", "zeros": SCALES}, TypeError, "integer zeros"),
        ({"scheme": "w8a16", "zeros": SCALES}, TypeError, "integer zeros"),
        ({"input_scale": 1.0}, ValueError, "does not quantize activations"),
        ({"scheme": "w4a8-int8", "input_scale": 0.0}, ValueError, "positive and finite"),
        ({"scheme": "w4a8-int8", "input_scale": torch.nan}, ValueError, "positive and finite"),
        ({"scheme": "w4a8-int8", "input_scale": torch.ones(2)}, ValueError, "single number"),
        ({"scheme": "w4a8-int8", "input_scale": "1"}, TypeError, "must be a number"),
        ({"scheme": "w4a8-int8", "input_zero": 3}, ValueError, "needs an input_scale"),
        ({"scheme": "w4a8-int8", "input_scale": 1, "input_zero": 128}, ValueError, "-128..127"),
        ({"scheme": "w4a8-fp8", "input_scale": 1, "input_zero": 3}, ValueError, "only int8 activations"),
        ({"groupsize": 64}, TypeError, "unknown option 'groupsize'"),
    ],
)
def test_bad_tensors_are_refused_by_cause(change, error, message):
    with pytest.raises(error, match=message):
        QuantLinear.from_quantized(**{"values": VALUES, "scales": SCALES} | change)


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        (torch.ones(2, 255), ValueError, r"\[\.\.\., 256\]"),
        (torch.ones(()), ValueError, r"\[\.\.\., 256\]"),
        (torch.ones(2, 256).long(), TypeError, "torch.int64"),
        ([1.0] * 256, TypeError, "list"),
    ],
)
def test_bad_input_is_refused_by_cause(x, error, message):
    with pytest.raises(error, match=message):
        QuantLinear.from_quantized(VALUES, SCALES)(x)


def test_one_scale_serves_the_whole_tensor():
    layer = QuantLinear.from_quantized(VALUES, torch.tensor([[0.5]]), torch.tensor([[3]]), group_size=-1)
    assert torch.equal(layer.dequantize(), (VALUES - 3) * 0.5)


@pytest.mark.parametrize("kind", [torch.float64, torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_scales_of_other_float_types_keep_their_values(kind):
    assert torch.equal(QuantLinear.from_quantized(VALUES, (SCALES * 0.75).to(kind)).dequantize(), VALUES * 0.75)


def test_rounding_float64_scales_is_reported():
    with pytest.warns(UserWarning, match="scales were rounded"):
        QuantLinear.from_quantized(VALUES, SCALES.double() / 3)


def test_the_layer_shares_no_memory_with_its_sources():
    sources = [VALUES.clone(), SCALES.clone(), SCALES.clone(), torch.ones(16)]
    layer = QuantLinear.from_quantized(*sources)
    before = layer(torch.ones(256))
    for source in sources:
        source.zero_()
    assert torch.equal(layer(torch.ones(256)), before)


def reloaded(layer):
    file = io.BytesIO()
    torch.save(layer, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


JOURNEYS = {
    "deepcopy": copy.deepcopy,
    "pickle": reloaded,
    "half": nn.Module.half,
    "double": nn.Module.double,
    "bfloat16": lambda layer: layer.to(BF16),
    "type": lambda layer: nn.Sequential(layer).type(torch.float16)[0],
    "cpu": nn.Module.cpu,
}


@pytest.mark.parametrize("journey", JOURNEYS.values(), ids=JOURNEYS)
@pytest.mark.parametrize(
    "options",
    [
        {"group_size": 64, "zeros": torch.float32, "act_order": True},
        {"scheme": "fp8-block"},
        {"scheme": "w8a8-int8", "input_scale": 0.0123, "input_zero": -7},
    ],
    ids=["w4a16", "fp8", "static int8"],
)
def test_copies_casts_and_moves_leave_the_weight_intact(device, journey, options):
    case = make_case(40, 200, device, scale_dtype=torch.float32, **options)
    x = torch.randn(3, 200, device=device, dtype=BF16)
    weight, y = case.layer.dequantize(), case.layer(x)
    layer = journey(case.layer).to(device)
    assert torch.equal(layer.dequantize(), weight) and torch.equal(layer(x), y)


def test_a_state_dict_loads_into_a_layer_of_the_same_kind(device):
    source, target = (make_case(40, 256, device, act_order=True, bias=BF16) for _ in range(2))
    target.layer.load_state_dict(source.layer.state_dict())
    source.check(x := torch.randn(3, 256, device=device, dtype=BF16), target.layer(x))


def test_a_state_dict_of_another_kind_is_refused_whole():
    """Its tensors have the right shapes, so only the header can tell."""
    source, target = (make_case(40, 256, "cpu", scale_dtype=kind) for kind in (torch.float16, BF16))
    with pytest.raises(RuntimeError, match=r"scale_type=float16.*but the layer is.*scale_type=bfloat16"):
        target.layer.load_state_dict(source.layer.state_dict())
    newer = target.layer.state_dict() | {"header": torch.tensor([2, 0, 0])}
    with pytest.raises(RuntimeError, match="reads version 1"):
        target.layer.load_state_dict(newer)
    assert torch.equal(target.layer.dequantize().double(), target.weight)


def test_gradients_reach_the_input_and_a_trainable_bias(device):
    case = make_case(128, 128, device, bias=BF16)
    case.layer.bias.requires_grad_()
    x = torch.randn(2, 3, 128, device=device, dtype=BF16, requires_grad=True)
    (x + case.layer(x)).sum().backward()
    torch.testing.assert_close(x.grad.double(), (1 + case.weight.sum(0)).expand_as(x), rtol=2**-7, atol=2**-6)
    assert (case.layer.bias.grad == 6).all()


def test_weight_describes_itself_for_free_and_reports_real_use():
    layer = QuantLinear.from_float(nn.Linear(64, 8)).half()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert (layer.weight.shape, layer.weight.dtype, layer.weight.device.type) == ((8, 64), torch.float16, "cpu")
    with pytest.warns(UserWarning, match="expands the layer"):
        assert torch.equal(layer.weight * 1, layer.dequantize().half())


@pytest.mark.filterwarnings("ignore:.*expands the layer")
@pytest.mark.parametrize(
    "read",
    [
        lambda weight: weight[2, 3:9].tolist(),
        lambda weight: weight.T.reshape(-1)[5].item(),
        lambda weight: [part.sum().item() for part in weight.split(3)],
        lambda weight: weight[1].numpy().tolist(),
        lambda weight: nn.functional.linear(torch.eye(64), weight).tolist(),
    ],
)
def test_slices_of_weight_read_as_those_of_the_dequantized_weight(read):
    layer = QuantLinear.from_float(nn.Linear(64, 8))
    assert read(layer.weight) == read(layer.dequantize())


@pytest.mark.filterwarnings("ignore:.*expands the layer")
def test_a_loop_over_the_rows_of_weight_expands_the_layer_once(monkeypatch):
    layer = QuantLinear.from_float(nn.Linear(64, 8))
    weight, calls = layer.dequantize(), []
    monkeypatch.setattr(layer, "dequantize", lambda: calls.append(None) or weight)
    assert [row.tolist() for row in layer.weight] == weight.tolist() and len(calls) == 1


@pytest.mark.parametrize(
    "write",
    [
        lambda weight: weight.zero_(),
        lambda weight: weight.data.add_(1),
        lambda weight: weight.detach().mul_(2),
        lambda weight: weight[0].zero_(),
        lambda weight: weight.data[:4].T.mul_(2),
        lambda weight: weight.chunk(2)[1].copy_(torch.ones(4, 64)),
        lambda weight: weight.__setitem__(0, 1),
        lambda weight: setattr(weight, "data", torch.zeros(8, 64)),
        lambda weight: torch._foreach_zero_([torch.ones(2), weight]),
    ],
)
def test_writes_to_weight_are_refused_rather_than_lost(write):
    with pytest.raises(RuntimeError, match="read-only"):
        write(QuantLinear.from_float(nn.Linear(64, 8)).weight)


@pytest.mark.parametrize("kind", [torch.clone, nn.Parameter])
def test_weight_cannot_be_assigned(kind):
    with pytest.raises(RuntimeError, match="read-only"):
        QuantLinear.from_float(nn.Linear(64, 8)).weight = kind(torch.zeros(8, 64))


@pytest.mark.parametrize("name", ["w4a8-fp8", "w8a8-int8"])
def test_only_fp8_weights_take_other_activation_scales_than_one_per_token(name):
    with pytest.raises(ValueError, match="cannot take an activation scale per group"):
        dataclasses.replace(load_scheme(name), activation_scope="group")


def test_float32_input_is_computed_in_float32():
    case = make_case(40, 200, "cpu", bias=torch.float32)
    with torch.autocast("cpu"):
        case.check(torch.randn(3, 200))


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
def test_float32_on_a_gpu_runs_the_reference_and_says_so_once(compiled):
    case = make_case(40, 200, "cuda", 64, act_order=True)
    x = torch.randn(3, 200, device="cuda")
    layer = torch.compile(case.layer, fullgraph=True, backend="aot_eager") if compiled else case.layer
    with pytest.warns(UserWarning, match="reference.*model.to") as caught:
        case.check(x, layer(x))
        case.check(x, layer(x))
    assert sum("qlinear" in str(warning.message) for warning in caught) == 1
    assert case.layer.kernel_for(x) == "reference"


@pytest.mark.gpu
def test_autocast_sends_float32_to_the_kernels():
    layer = make_case(40, 200, "cuda").layer
    x = torch.randn(3, 200, device="cuda")
    with torch.autocast("cuda", BF16):
        assert torch.equal(layer(x), layer(x.to(BF16)))


@pytest.mark.gpu
def test_forcing_a_kernel_and_handing_back():
    layer = make_case(256, 256, "cuda").layer
    chosen, last = layer.kernel_for(1), layer.available_kernels()[-1]
    layer.force_kernel(last)
    assert layer.kernel_for(1) == layer.kernel_for(999) == last != chosen
    layer.force_kernel(None)
    assert layer.kernel_for(1) == chosen


@pytest.fixture
def without_library(monkeypatch, tmp_path):
    monkeypatch.setattr(ops, "LIBRARY", tmp_path / "library.so")
    monkeypatch.setattr(ops, "load_library", ops.load_library.__wrapped__)
    monkeypatch.setattr(ops, "describe_gpu", ops.describe_gpu.__wrapped__)


def test_missing_or_broken_kernels_name_the_remedy(without_library):
    with pytest.raises(RuntimeError, match=r"without its CUDA kernels.*CUDA_HOME"):
        ops.load_library()
    ops.LIBRARY.write_text("not a library")
    with pytest.raises(RuntimeError, match=r"do not load under torch.*rebuild"):
        ops.load_library()


@pytest.mark.gpu
def test_a_gpu_without_kernels_is_an_error_not_a_fallback(without_library):
    layer = make_case(16, 128, "cuda").layer
    with pytest.raises(RuntimeError, match="without its CUDA kernels"):
        layer(torch.ones(128, device="cuda", dtype=BF16))
