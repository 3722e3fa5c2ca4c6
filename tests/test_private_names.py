"""Each private name of another library still does what we use it for. CI runs this on their oldest releases too."""

import ast
import inspect
import re
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import qlinear
from qlinear import private_names
from tiny_checkpoints import TOKENS, float_model

PACKAGE = Path(qlinear.__file__).parent
HOMES = {"private_names.py", "plugins/lm_eval.py"}
OF_TORCH = """
    _C _asdict _buffers _convert_weight_to_int4pack _current_level _disabled_torch_function_impl _dynamo _fields
    _forward_hooks _forward_pre_hooks _global_forward_hooks _global_forward_pre_hooks _int_mm _make
    _make_wrapper_subclass _modules _non_persistent_buffers_set _parameters _pytree _replace _scaled_mm _schema _value_
    _state_dict_hooks _version _weight_int4pack_mm
    _AutoDispatchBelowAutograd _cdata _dispatch _expr _functorch _grouped_mm _python_dispatch _subclasses _sympy
    _to_copy _unsafe_view
"""  # and of the standard library
OF_ACCELERATE = {"layers/dispatch.py": {"_hf_hook", "_old_forward"}}


def private_uses(tree):
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(_, name) | ast.keyword(str(name)):
                yield name
            case ast.Call(ast.Name("getattr" | "setattr" | "hasattr" | "delattr"), [_, ast.Constant(name), *_]):
                yield name
            case ast.Call(ast.Attribute(ast.Call(ast.Name("vars"))), [ast.Constant(name), *_]):
                yield name
            case ast.Subscript(ast.Call(ast.Name("vars")), ast.Constant(name)):
                yield name
            case ast.ImportFrom(module, names):
                yield from (*module.split("."), *(one.name for one in names))


def own_names(tree):
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name) | ast.Attribute(ast.Name("self"), name, ast.Store()):
                yield name


def test_no_other_file_uses_a_private_name():
    trees = {path.relative_to(PACKAGE).as_posix(): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}
    others = {name: tree for name, tree in trees.items() if name not in HOMES}
    known = {name for tree in others.values() for name in own_names(tree)} | set(OF_TORCH.split())

    def strays(file):
        found = {name for name in private_uses(trees[file]) if re.match("_[a-zA-Z]", name)}
        return found - known - OF_ACCELERATE.get(file, set())

    assert {file for file in trees if strays(file)} == HOMES, {file: strays(file) for file in others if strays(file)}


def test_a_model_is_built_from_a_config():
    config = float_model().config
    model = private_names.model_from_config(transformers.LlamaForCausalLM, config, dtype=torch.float16)
    assert type(model) is transformers.LlamaForCausalLM and model.dtype == torch.float16


def test_a_registered_config_hides_transformers_own(monkeypatch):
    monkeypatch.setitem(private_names.registered_configs(transformers.CONFIG_MAPPING), "llama", dict)
    assert transformers.CONFIG_MAPPING["llama"] is dict


def test_optional_tensors_may_be_missing_and_ignored_ones_extra(tmp_path):
    class Lenient(transformers.GPT2LMHeadModel):
        def __init__(self, config):
            super().__init__(config)
            private_names.set_optional_tensors(self, [*private_names.optional_tensors(self), r"ln_f\.bias"])

    float_model("gpt2").save_pretrained(tmp_path)
    tensors = {name: one.clone() for name, one in load_file(tmp_path / "model.safetensors").items()}
    del tensors["transformer.ln_f.bias"], tensors["transformer.ln_f.weight"]
    extra = {"transformer.h.0.attn.bias": torch.ones(1), "transformer.stray": torch.ones(1)}
    save_file(tensors | extra, tmp_path / "model.safetensors")
    model, info = Lenient.from_pretrained(tmp_path, output_loading_info=True)
    assert set(info["missing_keys"]) == {"transformer.ln_f.weight"}
    ignored = {name for name in extra if any(re.search(one, name) for one in private_names.ignored_tensors(model))}
    assert ignored == extra.keys() - set(info["unexpected_keys"]) == {"transformer.h.0.attn.bias"}


def test_t5_keeps_a_projection_in_float32_beside_float16_alone():
    model = transformers.T5Model(transformers.T5Config(vocab_size=8, d_model=8, d_ff=8, num_layers=1))
    assert [[*private_names.kept_in_float32(model, one)] for one in (torch.float16, torch.bfloat16)] == [["wo"], []]


def test_what_is_marked_is_not_initialized_again():
    model = float_model()
    for part in (*model.modules(), *model.parameters()):
        private_names.mark_initialized(part, initialized=False)
    mlp = model.model.layers[0].mlp.requires_grad_(False)
    layers = mlp.gate_proj, mlp.up_proj, mlp.down_proj
    for layer in layers:
        layer.weight.zero_()
    private_names.mark_initialized(mlp.gate_proj)
    private_names.mark_initialized(mlp.up_proj.weight)
    model.initialize_weights()
    assert [bool(layer.weight.any()) for layer in layers] == [False, False, True]


@pytest.mark.parametrize("usual", [True, False])
def test_conversions_on_saving(tmp_path, usual):
    private_names.set_conversions_on_saving(model := float_model("mixtral"), usual=usual)
    model.save_pretrained(tmp_path)
    assert any(".experts.0.w1." in name for name in load_file(tmp_path / "model.safetensors")) == usual


def test_a_loaded_adapter_is_seen_and_its_targets_are_known():
    peft = pytest.importorskip("peft")
    model, config = float_model(), peft.LoraConfig(target_modules=["q_proj"])
    assert not private_names.has_loaded_adapter(model)
    model.add_adapter(config)
    assert private_names.has_loaded_adapter(model)
    targets = [private_names.peft_targets(peft.LoraModel, config, f"layers.0.{name}") for name in ("q_proj", "k_proj")]
    assert targets == [True, False]


def test_a_model_in_one_process_has_no_mesh():
    """tests/hf/test_parallel.py shards by the mesh of two."""
    assert private_names.device_mesh(float_model()) is None


@pytest.mark.parametrize("name", ["eager", "sdpa"])
def test_the_attention_is_the_one_that_was_set(name):
    (model := float_model()).set_attn_implementation(name)
    assert private_names.attention_name(model.config) == name


def test_hub_kernels_are_where_transformers_looks_for_them():
    from transformers.utils import kernel_config

    (name,) = set(re.findall(r"module\.(_\w+)\.keys", inspect.getsource(kernel_config)))
    module, kernel = torch.nn.Module(), object()
    assert not private_names.hub_kernels(module)
    setattr(module, name, {"rotary": kernel})
    assert list(private_names.hub_kernels(module)) == [kernel]


def test_generate_makes_its_criteria_once():
    model, made = float_model(), []

    def make(*arguments, **keywords):
        made.append(private_names.stopping_criteria(model, *arguments, **keywords))
        return made[-1]

    private_names.set_criteria_maker(model, make)
    model.generate(TOKENS, min_new_tokens=3, max_new_tokens=3)
    assert [criteria.max_length for criteria in made] == [TOKENS.shape[1] + 3]


def test_implementations_are_set_on_one_config():
    model = float_model("mixtral")
    assert private_names.takes_any_attention(model) and private_names.takes_static_cache(model)
    before = private_names.settings_of(model.config)
    private_names.set_implementations(model.config, private_names.attention_name(model.config), "batched_mm")
    assert private_names.settings_of(model.config) == before and model.config._experts_implementation == "batched_mm"
    private_names.set_implementations(model.config, "other")
    assert private_names.attention_name(model.config) == "other"


def test_only_a_stack_of_experts_has_a_gate():
    mlp, joined = float_model("mixtral").model.layers[0].mlp, torch.randn(3, 8)
    expected = torch.nn.functional.silu(joined[:, :4]) * joined[:, 4:]
    assert torch.equal(private_names.expert_gate(mlp.experts)(joined), expected)
    assert private_names.expert_gate(mlp) is None


def test_the_norm_after_the_experts_is_applied_where_there_is_one():
    if "muse_spark" not in transformers.CONFIG_MAPPING:
        pytest.skip("no architecture of this release has one")
    from transformers.models.muse_spark import modeling_muse_spark as home

    (kind,) = (one for name, one in vars(home).items() if name.endswith("Experts") and one.__module__ == home.__name__)
    config = transformers.AutoConfig.for_model("muse_spark").get_text_config()
    with torch.device("meta"):
        experts = kind(config)
        y = torch.empty(3, experts.down_proj.shape[2 if experts.is_transposed else 1])
        normed = private_names.post_expert_norm(experts, y, torch.zeros(3, dtype=torch.long))
    assert normed is not y and normed.shape == y.shape
