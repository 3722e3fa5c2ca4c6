"""With batch_invariant, a row's bits depend on neither M nor the other rows."""

import copy
import pickle

import pytest
import torch

import qlinear
from expert_blocks import Block
from helpers import SCHEMES, make_case
from qlinear import QuantExperts, QuantLinear
from qlinear.layers.merged import merge, obstacle
from tiny_checkpoints import float_model

BF16, FP32 = torch.bfloat16, torch.float32
PER_ROW = [name for name in SCHEMES if name != "fp8-tensor"]
OPTIONS = [
    *({"scheme": scheme} for scheme in PER_ROW),
    {"scheme": "w4a16", "group_size": 32, "zeros": torch.int8, "scale_dtype": FP32, "act_order": True},
    {"scheme": "w4a8-fp8", "group_size": 64, "zeros": torch.int8},
    {"scheme": "w8a8-int8", "symmetric_activations": False},
    {"scheme": "w8a8-int8", "group_size": 128},
    {"scheme": "fp8-tensor", "input_scale": 0.01},
]


def changes_of(kernel_for, most):
    """Both sides of every size at which the kernel changes."""
    names = [kernel_for(size) for size in range(1, most + 1)]
    return {size + side for size in range(1, most) if names[size - 1] != names[size] for side in (0, 1)} | {1, 2, most}


def assert_rows_keep_their_bits(run, inputs, sizes):
    whole = run(*inputs)
    for size in sorted(sizes):
        rows = torch.randperm(len(whole), device=whole.device)[:size]
        assert torch.equal(run(*(one[rows] for one in inputs)).view(torch.uint8), whole[rows].view(torch.uint8)), size


@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: "-".join(map(str, options.values())))
@pytest.mark.parametrize(("n", "k"), [(72, 1100), (1024, 4096), (14336, 2048)])
def test_a_layer_across_every_change_of_kernel(device, options, n, k):
    if device == "cpu" and n > 100:
        pytest.skip("a CPU has one kernel for every size")
    case, most = make_case(n, k, device, bias=FP32, **options), 150 if device == "cpu" else 8200
    sizes = changes_of(case.layer.kernel_for, most)
    case.layer.batch_invariant = True
    x = torch.randn(most, k, device=device, dtype=FP32 if device == "cpu" else torch.float16)
    assert_rows_keep_their_bits(case.layer, [x], sizes | changes_of(case.layer.kernel_for, most))
    case.check(x[:9])


@pytest.mark.gpu
@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: "-".join(map(str, options.values())))
def test_all_kernels_of_an_order_give_the_same_bits(dtype, options):
    layer = make_case(520, 2200, "cuda", bias=FP32, **options).layer
    x, firsts = torch.randn(300, 2200, device="cuda", dtype=dtype), {}
    for name, kernel in layer._kernels_by_name().items():
        layer.force_kernel(name)
        first_name, first = firsts.setdefault(kernel.order, (name, layer(x)))
        assert kernel.order is None or torch.equal(layer(x), first), (name, first_name)


@pytest.mark.filterwarnings("ignore:qlinear. this input runs on the slow")
@pytest.mark.parametrize("dtype", [FP32, torch.float64])
def test_the_reference_too(device, dtype):
    layer = make_case(72, 1100, device, bias=FP32).layer
    layer.batch_invariant = True
    layer.force_kernel("reference" if device == "cpu" else None)
    assert_rows_keep_their_bits(layer, [torch.randn(70, 1100, device=device, dtype=dtype)], {1, 2, 3, 17, 64})
    assert layer(torch.ones(2, 0, 1100, device=device, dtype=dtype)).shape == (2, 0, 72)


@pytest.mark.parametrize("scheme", PER_ROW)
@pytest.mark.parametrize("in_stages", [False, True], ids=["whole", "in stages"])
def test_experts_across_every_change_of_kernel(device, scheme, in_stages):
    block, top_k = Block.random(scheme, 6, *((140, 75) if device == "cpu" else (1024, 520)), device, bias=FP32), 3
    experts, most = block.layer, 150 if device == "cpu" else 1500
    if in_stages:
        experts.recipe = experts.recipe._replace(finish=lambda y, _: y)

    def kernels_for(tokens):
        return experts.kernels_for(tokens * top_k)

    sizes = changes_of(kernels_for, most)
    experts.batch_invariant = True
    inputs = block.routing(most, top_k, FP32 if device == "cpu" else torch.float16)
    assert_rows_keep_their_bits(experts, inputs, sizes | changes_of(kernels_for, most))
    block.check(*block.routing(9, top_k))


def test_experts_follow_their_layers(device):
    experts = Block.random("w4a16", 4, 128, 128, device).layer
    for wanted in (True, False):
        for layer in experts.layers().values():
            layer.batch_invariant = wanted
        assert experts.batch_invariant == wanted
        assert all(one.is_invariant == wanted for one in experts.projections())


def test_merged_layers_keep_their_members_bits(device):
    layers = [make_case(n, 4096, device).layer for n in ((32, 16) if device == "cpu" else (14336, 256))]
    layers[0].batch_invariant = True
    assert "batch-invariant" in obstacle(layers)
    layers[1].batch_invariant = True
    merged, x = merge(layers), torch.randn(200, 4096, device=device, dtype=torch.float16)
    assert torch.equal(merged(x)[:3], torch.cat([layer(x[:3]) for layer in layers], 1))


def test_every_way_to_build_a_layer_takes_it_and_copies_keep_it():
    values, scales = torch.ones(32, 128, dtype=torch.int8), torch.ones(32, 1)
    down = torch.ones(128, 16, dtype=torch.int8), torch.ones(128, 1)
    for layer in (
        QuantLinear.from_float(torch.nn.Linear(128, 32), batch_invariant=True),
        QuantLinear.from_quantized(values, scales, batch_invariant=True),
        QuantExperts.from_quantized([(values, scales)], [down], batch_invariant=True),
    ):
        layer.load_state_dict(layer.state_dict())
        assert all(one.batch_invariant for one in (copy.deepcopy(layer).half(), pickle.loads(pickle.dumps(layer))))


def test_from_pretrained_reaches_dense_layers_and_experts(tmp_path):
    float_model("qwen3_moe").save_pretrained(tmp_path)
    model = qlinear.from_pretrained(tmp_path, "w4a16", batch_invariant=True)
    layers = [one for one in model.modules() if isinstance(one, QuantLinear | QuantExperts)]
    assert any(isinstance(one, QuantExperts) for one in layers) and all(one.batch_invariant for one in layers)
    qlinear.set_batch_invariant(model, False)
    assert not any(one.batch_invariant for one in layers)


def test_one_scale_for_a_whole_batch_is_refused_before_anything_changes():
    model = torch.nn.Sequential(*(make_case(16, 128, "cpu", scheme=scheme).layer for scheme in ("w4a16", "fp8-tensor")))
    with pytest.raises(ValueError, match=r"1 cannot be batch-invariant.*fp8-channel"):
        qlinear.set_batch_invariant(model)
    assert not model[0].batch_invariant
    with pytest.raises(TypeError, match="True or False"):
        model[0].batch_invariant = "no"


def test_it_cannot_be_set_too_early_or_beside_a_kernel_that_varies():
    model = torch.nn.Sequential(torch.nn.Linear(128, 16))
    with pytest.raises(ValueError, match="quantize first"):
        qlinear.set_batch_invariant(model)
    with pytest.raises(ValueError, match="0 cannot be batch-invariant"):
        qlinear.quantize_model(model, "fp8-tensor", batch_invariant=True)
    assert type(model[0]) is torch.nn.Linear
    qlinear.quantize_model(model, batch_invariant=True)
    with pytest.raises(ValueError, match="cpu-gemm cannot be forced"):
        model[0].force_kernel("cpu-gemm")
    model[0].batch_invariant = False
    model[0].force_kernel("cpu-gemm")
    with pytest.raises(ValueError, match="cpu-gemm cannot be forced"):
        model[0].batch_invariant = True


def test_compiled_code_serves_every_m():
    layer, block = make_case(24, 128, "cpu").layer, Block.random("w4a16", 3, 128, 32, "cpu")
    block.layer.recipe = block.layer.recipe._replace(finish=lambda y, _: y)
    for module, inputs in (
        (layer, lambda m: [torch.randn(m, 128).double()]),
        (block.layer, lambda m: block.routing(m, 2)),
    ):
        module.batch_invariant = True
        torch.compiler.reset()
        compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
        compiled(*inputs(5))
        with torch.compiler.set_stance("fail_on_recompile"):
            torch.testing.assert_close(compiled(*(given := inputs(9))), module(*given))
