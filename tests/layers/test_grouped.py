"""A block's grouped weights, against the same experts as layers of their own."""

import copy
import pickle
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_model
from torch import nn
from torch.nn.functional import silu

from helpers import make_case
from qlinear import QuantExperts, QuantLinear
from qlinear.kernels import expert_plans
from qlinear.layers.dispatch import hook_like
from qlinear.layers.experts import Recipe

BF16 = torch.bfloat16
COUNT, HIDDEN, INNER = 5, 200, 152
VARIANTS = {
    "act-order": lambda e: {"act_order": True, "group_size": 32, "zeros": torch.int8, "bias": BF16},
    "act-order, int8": lambda e: {"act_order": True, "group_size": 64, "scheme": "w4a8-int8"},
    "float zeros": lambda e: {"zeros": torch.float32, "bias": torch.float32},
    "asymmetric": lambda e: {"scheme": "w8a8-int8", "symmetric_activations": False},
    "asymmetric, int4": lambda e: {"scheme": "w4a8-int8", "symmetric_activations": False},
    "static": lambda e: {"scheme": "fp8-tensor", "input_scale": 2.0**-e / 20},  # which clips in the later experts
    "static zeros": lambda e: {"scheme": "w8a8-int8", "input_scale": 0.02 * (1 + e), "input_zero": 30 * (e - 2)},
    "blocks": lambda e: {"scheme": "fp8-block", "bias": BF16},
}


def make_layers(device, options=lambda e: {}, hidden=HIDDEN, inner=INNER):
    """An expert's gate and up projection get one column order, as they do from one input."""
    layers = {}
    for expert in range(COUNT):
        for name, shape in (("gate", (inner, hidden)), ("up", (inner, hidden)), ("down", (hidden, inner))):
            torch.manual_seed(2 * expert + (name == "down"))
            magnitudes = lambda shape, size=2 + (name == "up"): torch.full(shape, size / 100)  # noqa: E731
            layers[f"{expert}.{name}_proj"] = make_case(*shape, device, scales=magnitudes, **options(expert)).layer
    return layers


def routing(tokens, device, hidden=HIDDEN, dtype=BF16):
    x, index = (
        torch.randn(tokens, hidden, device=device).to(dtype),
        torch.randint(-1, COUNT, (tokens, 3), device=device),
    )
    return x, index, torch.rand(tokens, 3, device=device)


def looped(layers, x, index, weights):
    y = torch.zeros_like(x, dtype=torch.float32)
    for expert in range(COUNT):
        gate, up, down = (layers[f"{expert}.{name}_proj"] for name in ("gate", "up", "down"))
        inner = (silu(gate(x).float()) * up(x).float()).to(x.dtype)
        y = y + down(inner).float() * (weights * (index == expert)).sum(1, keepdim=True)
    return y


def distance(found, wanted):
    return float((found.detach().float() - wanted.detach().float()).norm() / wanted.detach().float().norm())


@pytest.mark.parametrize("name", VARIANTS)
def test_each_expert_keeps_its_own_order_and_range(device, name):
    layers = make_layers(device, VARIANTS[name])
    alone, block = copy.deepcopy(layers), QuantExperts(layers)
    assert all(block.projections())
    bound = 0.03 if layers["0.up_proj"].scheme.activations else 0.012  # a last bit can flip an 8-bit code
    for tokens in (1, 300):
        inputs = routing(tokens, device)
        inputs[1][0, 0] = 3
        assert distance(block(*inputs), looped(alone, *inputs)) < bound
        assert torch.equal(looped(block.layers(), *inputs), looped(alone, *inputs))  # the views run too
    block._most_direct_pairs = 0
    for projection in block.projections() if device == "cuda" else ():
        for kernel in expert_plans.routable_kernels(*projection.target())[::3]:
            projection.force(kernel)
            assert distance(block(*inputs), looped(alone, *inputs)) < bound, kernel.name


def test_an_expert_whose_columns_are_in_order_joins_those_with_act_order(device):
    layers = make_layers(device, lambda e: {"act_order": e % 2, "group_size": 64}, hidden=256, inner=128)
    alone, block, inputs = copy.deepcopy(layers), QuantExperts(layers), routing(40, device, 256)
    assert all(block.projections()) and distance(block(*inputs), looped(alone, *inputs)) < 0.01


@pytest.mark.parametrize("name", ["act-order", "blocks"])
@pytest.mark.parametrize("compiled", [False, True])
def test_gradients_reach_the_input_and_the_routing_weights(device, name, compiled):
    layers = make_layers(device, VARIANTS[name])
    alone, block, (x, index, weights) = copy.deepcopy(layers), QuantExperts(layers), routing(50, device)
    block = torch.compile(block, fullgraph=True, backend="aot_eager") if compiled else block
    inputs, pull = (x.requires_grad_(), weights.requires_grad_()), torch.randn_like(x)
    found, wanted = (
        torch.autograd.grad((y * pull).sum(), inputs)
        for y in (block(x, index, weights), looped(alone, x, index, weights))
    )
    assert max(map(distance, found, wanted)) < 0.02


@pytest.mark.filterwarnings("ignore:qlinear.*one at a time")
def test_a_bias_trains(device):
    block, inputs = QuantExperts(make_layers(device, lambda e: {"bias": BF16})), routing(30, device)
    bias = block.get_submodule("2.down_proj").bias.requires_grad_()
    block(*inputs).sum().backward()
    assert distance(bias.grad, (inputs[2] * (inputs[1] == 2)).sum().expand(HIDDEN)) < 0.01
    with torch.no_grad():
        bias += 50
        assert distance(block(*inputs), looped(block.layers(), *inputs)) < 0.01


def test_another_gate_and_a_norm_run_between_the_grouped_kernels(device):
    layers, (x, index, weights) = make_layers(device), routing(30, device)
    recipe = Recipe(lambda gate, up: 2 * silu(gate) * up, finish=lambda y, experts: y * experts[:, None])
    wanted = looped(layers, x, index, 2 * weights * index)
    assert distance(QuantExperts(layers, recipe)(x, index, weights), wanted) < 0.012


def test_the_weights_are_held_once(device):
    block = QuantExperts(make_layers(device))
    storages = {buffer.untyped_storage().data_ptr() for name, buffer in block.named_buffers() if "codes" in name}
    assert storages == {projection.packed.codes.data_ptr() for projection in block.projections()}
    assert block.to(device).half().projections()[0].packed.codes.data_ptr() in storages  # as a captured graph needs


def replace(block, other):
    block.set_submodule("1.up_proj", other.get_submodule("1.up_proj"))


def assign_behind_its_back(block, other):
    for name, buffer in other.named_buffers():
        block.get_submodule(name.rpartition(".")[0])._buffers[name.rpartition(".")[2]] = buffer.clone()


CHANGES = {
    "replace": replace,
    "one expert": lambda block, other: setattr(block, "2", other.get_submodule("2")),
    "assign to one": lambda block, other: block.get_submodule("2").load_state_dict(
        other.get_submodule("2").state_dict(), assign=True
    ),
    "bias": lambda block, _: setattr(bias := block.get_submodule("4.down_proj").bias, "data", bias.data + 50),
    "behind its back": assign_behind_its_back,
    "load": lambda block, other: block.load_state_dict(other.state_dict()),
    "assign": lambda block, other: block.load_state_dict(other.state_dict(), assign=True),
    "hook": lambda block, _: block.get_submodule("3.down_proj").register_forward_hook(lambda _, __, y: -y),
    "float": lambda block, _: block.set_submodule(
        "0.down_proj", nn.Linear(INNER, HIDDEN).to(block.get_buffer("0.up_proj.codes").device, BF16)
    ),
}


@pytest.mark.filterwarnings("ignore:qlinear.*one at a time")
@pytest.mark.parametrize(
    ("change", "compiled"), [*((name, False) for name in CHANGES), ("assign", True), ("float", True)]
)
@torch.no_grad()
def test_a_change_to_any_experts_layer_counts(device, change, compiled):
    block, inputs = QuantExperts(make_layers(device, lambda e: {"bias": BF16})), routing(30, device)
    sizes = {name: (one.out_features, one.in_features) for name, one in block.layers().items()}
    other = QuantExperts({name: make_case(*size, device, bias=BF16).layer for name, size in sizes.items()})
    run = torch.compile(block, backend="eager") if compiled else block
    before = run(*inputs)
    CHANGES[change](block, other)
    wanted = looped(block.layers(), *inputs)
    assert distance(run(*inputs), wanted) < 0.01 < distance(before, wanted) / 5


def test_the_block_is_grouped_again_once_a_hook_is_gone(device):
    block = QuantExperts(make_layers(device))
    with block.get_submodule("3.up_proj").register_forward_pre_hook(lambda *_: None):
        assert not block.projections()[0]
    assert all(block.projections())


def test_the_joined_weight_goes_with_its_layers_tensors(device):
    """As accelerate offloads them."""
    block = QuantExperts(make_layers(device))
    joined = weakref.ref(block.projections()[0].packed.codes.untyped_storage())
    for layer in block.layers().values():
        layer._buffers["codes"] = layer.codes.to("meta")
    assert joined() is None


@pytest.mark.parametrize("name", ["act-order", "blocks"])
@pytest.mark.parametrize("tool", ["accelerate", "safetensors", "torch"])
def test_other_tools_save_every_expert(tmp_path, device, name, tool):
    block, path = QuantExperts(make_layers(device, VARIANTS[name])), tmp_path / "model.safetensors"
    if tool == "accelerate":
        pytest.importorskip("accelerate").utils.save(block.state_dict(), path, safe_serialization=True)
    elif tool == "safetensors":
        save_model(block, path)
    else:
        torch.save(copy.deepcopy(block.state_dict()), path)
        torch.save(block.state_dict(), path)
    stored, state = load_file(path) if tool != "torch" else torch.load(path.open("rb")), block.state_dict()
    assert stored.keys() == state.keys() and all(torch.equal(stored[key].cpu(), state[key].cpu()) for key in state)
    assert path.stat().st_size < 3 * sum(tensor.nbytes for tensor in state.values())
    assert state["2.up_proj.codes"].data_ptr() == block.get_buffer("2.up_proj.codes").data_ptr()  # nothing is copied


@pytest.mark.parametrize("name", ["float zeros", "static"])
def test_offloaded_experts_give_the_same_bits_and_only_the_chosen_are_fetched(device, name, monkeypatch):
    hooks = pytest.importorskip("accelerate.hooks")
    whole = QuantExperts(make_layers(device, VARIANTS[name]))
    block, fetches = copy.deepcopy(whole), set()
    for key, layer in block.layers().items():
        hook_like(layer, hooks.AlignDevicesHook(whole.projections()[0].packed.codes.device), offload=True)
        fetch = layer._hf_hook.pre_forward
        monkeypatch.setattr(
            layer._hf_hook, "pre_forward", lambda one, key=key, fetch=fetch: (fetches.add(key[0]), fetch(one))
        )
    monkeypatch.setattr(QuantExperts, "_one_by_one", None)
    for tokens in (1, 200):
        x, index, weights = routing(tokens, device)
        index = torch.tensor([1, 4, -1, COUNT], device=device)[index % 4]
        index[0, :2] = torch.tensor([4, 1])
        assert torch.equal(block(x, index, weights), whole(x, index, weights))
    assert fetches == {"1", "4"} and all(layer.codes.is_meta for layer in block.layers().values())
    assert not block(x, torch.full_like(index, -1), weights).any()
    found, wanted = (torch.autograd.grad(one(x.requires_grad_(), index, weights).sum(), x)[0] for one in (block, whole))
    assert torch.equal(found, wanted)


def test_a_copy_is_its_own(device):
    block, inputs = QuantExperts(make_layers(device, lambda e: {"bias": BF16})), routing(9, device)
    before = block(*inputs)
    for twin in (copy.deepcopy(block), pickle.loads(pickle.dumps(block))):
        assert all(twin.projections()) and torch.equal(twin(*inputs), before)
        twin.get_submodule("4.down_proj").bias.data += 9
        assert not torch.equal(twin(*inputs), before) and torch.equal(block(*inputs), before)


@pytest.mark.gpu
def test_experts_in_several_schemes_run_one_by_one_and_say_so():
    layers, inputs = make_layers("cuda", lambda e: {"group_size": 32 if e == 2 else 64}), routing(30, "cuda")
    with pytest.warns(UserWarning, match="one at a time.*group sizes differ") as caught:
        assert distance(QuantExperts(layers)(*inputs), looped(layers, *inputs)) < 0.01
    assert len(caught) == 1


def test_the_two_projections_may_differ_in_scheme(device):
    narrow, wide = make_layers(device), make_layers(device, lambda e: {"scheme": "w8a16"})
    layers, inputs = {name: (wide if "down" in name else narrow)[name] for name in wide}, routing(30, device)
    block = QuantExperts(layers)
    assert all(block.projections()) and distance(block(*inputs), looped(layers, *inputs)) < 0.01


def test_it_prints_one_expert_for_all():
    text = repr(QuantExperts(make_layers("cpu")))
    assert "(0-4): 5 x" in text and text.count(QuantLinear.__name__) == 3
