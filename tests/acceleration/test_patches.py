"""Whatever changes the plain model's result must change the accelerated model's too."""

import contextlib
import copy
import functools
import types
import warnings

import pytest
import torch
import transformers
from torch import nn
from transformers import masking_utils
from transformers.integrations import sdpa_attention
from transformers.models.cohere import modeling_cohere
from transformers.models.llama import modeling_llama as llama

import qlinear
from acceleration.twins import assert_follows, cache_of, generate, pair
from qlinear.acceleration.patches import Patches
from qlinear.acceleration.snapshot import Snapshot
from tiny_checkpoints import TOKENS, distance, float_model, logits

pytestmark = pytest.mark.filterwarnings("ignore:qlinear. accelerate gains nothing", "ignore:.*past_key_values")

ATTENTIONS, MASKS = transformers.AttentionInterface, transformers.AttentionMaskInterface


def halved(function):
    """It passes for the original, and halves its first result."""

    @functools.wraps(function, updated=())
    def patched(*arguments, **keywords):
        result = function(*arguments, **keywords)
        return (result[0] / 2, *result[1:]) if isinstance(result, tuple) else result / 2

    return patched


def short_sighted(**keywords):
    window = masking_utils.sliding_window_causal_mask_function(3)
    return masking_utils.sdpa_mask(**keywords | {"mask_function": window, "allow_is_causal_skip": False})


def halving(owner, name):
    return lambda patch, model: patch.setattr(owner, name, halved(getattr(owner, name)))


def register(patch, interface, name, function):
    patch.setitem(interface._global_mapping, name, None)  # so that it is undone
    interface.register(name, function)


def new_attention(patch, model):
    register(patch, ATTENTIONS, "halved", halved(sdpa_attention.sdpa_attention_forward))
    register(patch, MASKS, "halved", masking_utils.sdpa_mask)
    model.set_attn_implementation("halved")


def patched_eager(patch, model):
    model.set_attn_implementation("eager")
    halving(llama, "eager_attention_forward")(patch, model)


def local_attention(patch, model):
    patch.setattr(llama, "ALL_ATTENTION_FUNCTIONS", ATTENTIONS())
    llama.ALL_ATTENTION_FUNCTIONS["sdpa"] = halved(sdpa_attention.sdpa_attention_forward)


def hub_kernel(patch, model):
    """As `kernelize` installs one."""
    if not (functions := getattr(model.model.layers[0].self_attn, "_kernel_funcs", None)):
        pytest.skip("needs the kernels package")
    rotate = next(iter(functions.values()))
    patch.setitem(vars(rotate), "forward", types.MethodType(lambda self, queries, keys, *_: (queries, keys), rotate))


def halved_keys(patch, model):
    update = transformers.DynamicCache.update
    patch.setattr(transformers.DynamicCache, "update", lambda self, keys, *a, **k: update(self, keys / 2, *a, **k))


PATCHES = {
    "new attention": new_attention,
    "stock name": lambda patch, _: register(patch, ATTENTIONS, "sdpa", halved(sdpa_attention.sdpa_attention_forward)),
    "local attention": local_attention,
    "eager attention": patched_eager,
    "mask": lambda patch, _: register(patch, MASKS, "sdpa", short_sighted),
    "rotation": halving(llama, "apply_rotary_pos_emb"),
    "rotation helper": halving(llama, "rotate_half"),
    "torch's attention": halving(nn.functional, "scaled_dot_product_attention"),
    "MLP class": halving(llama.LlamaMLP, "forward"),
    "attention class": halving(llama.LlamaAttention, "forward"),
    "norm class": halving(llama.LlamaRMSNorm, "forward"),
    "call of a class": halving(llama.LlamaMLP, "__call__"),
    "cache class": halved_keys,
    "hub kernel": hub_kernel,
}


@contextlib.contextmanager
def one_notice():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    assert sum("accelerate leaves" in str(one.message) for one in caught) == 1


@pytest.mark.parametrize("is_later", [False, True], ids=["before", "after"])
@pytest.mark.parametrize("name", PATCHES)
def test_a_patch_takes_the_plain_path_with_one_notice(name, is_later, monkeypatch):
    plain, fast = (float_model(initializer_range=0.1, num_attention_heads=4, num_key_value_heads=2) for _ in range(2))
    fast.load_state_dict(plain.state_dict())
    stock = logits(qlinear.accelerate(fast) if is_later else fast)
    with monkeypatch.context() as patch:
        PATCHES[name](patch, plain)
        expected = logits(plain)
    PATCHES[name](monkeypatch, fast)
    with one_notice():
        qlinear.accelerate(fast)
        assert torch.equal(logits(fast), expected) and torch.equal(logits(fast), expected)
    assert distance(expected, stock) > 1e-3


@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen2", "qwen3"])
@pytest.mark.parametrize("implementation", ["eager", "sdpa", "flex_attention", "flash_attention_2"])
def test_stock_code_is_no_obstacle(kind, implementation):
    model = float_model(kind)
    model.config._attn_implementation = implementation
    patches = Patches(model)
    assert not any(patches.obstacle_in(module, name) for name, module in model.named_modules())


def test_the_fast_path_returns_once_a_patch_is_gone(device, monkeypatch, steps):
    plain, fast = pair(device)
    with monkeypatch.context() as patch, one_notice():
        PATCHES["stock name"](patch, fast)
        assert_follows(plain, generate(fast))
    assert not steps
    assert_follows(plain, generate(fast))
    assert len(steps) == 5


def test_a_global_hook_sees_every_module(device):
    plain, fast = pair(device)
    generate(fast)
    halve = nn.modules.module.register_module_forward_hook(
        lambda module, _, output: output / 2 if isinstance(module, llama.LlamaMLP) else None
    )
    with halve, one_notice():
        assert_follows(plain, generate(fast))


def setting(path, value):
    *owners, name = path.split(".")
    return lambda patch, model: setattr(functools.reduce(getattr, owners, model), name, value)


def hook(patch, model):
    model.model.layers[0].mlp.register_forward_hook(lambda *arguments: arguments[-1] * 3)


SETTINGS = {
    "scaling": setting("model.layers.0.self_attn.scaling", 0.05),
    "epsilon": setting("model.norm.variance_epsilon", 5.0),
    "rotary scaling": setting("model.rotary_emb.attention_scaling", 1.5),
    "fewer layers": setting("config.num_hidden_layers", 1),
    "not causal": setting("config.is_causal", False),
    "one layer not causal": setting("model.layers.0.self_attn.is_causal", False),
    "layer order": lambda patch, model: setattr(model.model, "layers", model.model.layers[::-1]),
    "another model's rotation": lambda patch, _: patch.setattr(llama, "rotate_half", modeling_cohere.rotate_half),
    "another mask": lambda patch, model: (
        patch.setattr(llama, "create_causal_mask", masking_utils.create_sliding_window_causal_mask),
        setattr(model.config, "sliding_window", 3),
    ),
}


@pytest.mark.filterwarnings("ignore:qlinear. accelerate leaves")
@pytest.mark.parametrize("name", SETTINGS)
def test_a_later_setting_takes_effect(device, name, monkeypatch):
    plain, fast = pair(device)
    before = generate(fast).logits[0]
    for model in (plain, fast):
        SETTINGS[name](monkeypatch, model)
    found, expected = (generate(model).logits[0] for model in (fast, plain))
    assert distance(found, expected) < (1e-5 if device == "cpu" else 1e-2)
    assert distance(before, expected) > 5e-2


def test_a_config_that_asks_for_tuples_gets_them():
    plain, fast = pair("cpu")
    fast.config.return_dict = plain.config.return_dict = False
    outcomes = []
    with torch.no_grad(), one_notice():
        for model in (plain, fast):
            try:
                outcomes.append(type(model(TOKENS)))
            except AttributeError as error:  # some releases trip over their own tuple
                outcomes.append(str(error))
    assert outcomes[0] == outcomes[1]


@pytest.mark.parametrize("change", [hook, new_attention, PATCHES["MLP class"]], ids=["hook", "attention", "class"])
@torch.no_grad()
def test_a_change_between_two_steps_takes_effect(change, monkeypatch):
    results = []
    with one_notice():
        for model in pair("cpu"):
            cache = cache_of(model(TOKENS))
            model(TOKENS[:, :1], past_key_values=cache)
            with monkeypatch.context() as patch:
                change(patch, model)
                results.append(model(TOKENS[:, 1:2], past_key_values=cache).logits)
    assert distance(*results) < 1e-5


def test_a_change_between_two_calls_of_generate_on_one_cache_takes_effect():
    results = []
    with one_notice():
        for model in pair("cpu"):
            first, mlp = generate(model), model.model.layers[0].mlp
            mlp.forward = halved(mlp.forward)
            results.append(generate(model, first.sequences, past_key_values=cache_of(first)).logits[0])
    assert distance(*results) < 1e-5


@pytest.mark.parametrize("beams", [1, 3])
def test_steps_do_not_look_over_every_module(beams, monkeypatch):
    _, fast = pair("cpu")
    generate(fast)
    looks, is_current = [], Snapshot.is_current
    monkeypatch.setattr(Snapshot, "is_current", lambda *arguments: looks.append(None) or is_current(*arguments))
    generate(fast, num_beams=beams)
    assert len(looks) == 1


class Counting(llama.LlamaForCausalLM):
    """As remote code is, it comes from outside transformers."""

    calls = 0

    def forward(self, input_ids, past_key_values=None, position_ids=None, **keywords):
        self.calls += 1
        output = super().forward(input_ids, past_key_values=past_key_values, position_ids=position_ids, **keywords)
        output.logits *= self.calls
        return output


def test_a_model_that_changes_as_it_runs_is_left_alone(recordings):
    plain = float_model()
    plain.__class__ = Counting
    fast = qlinear.accelerate(copy.deepcopy(plain))
    with one_notice():
        for _ in range(3):
            assert torch.equal(logits(fast), logits(plain))
    assert fast.calls == 3 and not recordings


def test_foreign_code_must_vouch_for_a_static_cache(steps):
    plain = float_model()
    plain.__class__ = type(
        "Remote", (llama.LlamaForCausalLM,), {"_can_compile_fullgraph": False, "__module__": __name__}
    )
    with pytest.warns(UserWarning, match="Remote does not declare that it works with a static cache"):
        assert_follows(plain, generate(qlinear.accelerate(copy.deepcopy(plain))))
    assert not steps
