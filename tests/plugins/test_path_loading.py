"""Tools that take only a path, after `qlinear.enable`."""

import json

import pytest
import torch
import transformers
from transformers import AutoModel, AutoModelForCausalLM

import qlinear
from tiny_checkpoints import add_tokenizer, assert_same_layers, float_model, logits, quantized_layers

pytestmark = pytest.mark.filterwarnings("ignore:qlinear")


@pytest.fixture
def enabled():
    qlinear.enable()
    qlinear.enable()
    yield
    qlinear.disable()


def saved(path, save_format=None, kind="llama", scheme="w4a16"):
    model = float_model(kind).bfloat16()
    qlinear.quantize_model(model, scheme, **{"group_size": 64} if scheme == "w4a16" else {})
    model.hf_quantizer.save_format = save_format
    model.save_pretrained(path)
    return qlinear.from_pretrained(path)


def adapter_for(base, path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    peft.get_peft_model(qlinear.from_pretrained(base), config).save_pretrained(path)
    (model := qlinear.from_pretrained(base)).load_adapter(path)
    return model


def edit(path, change):
    change(values := json.loads(path.read_text()))
    path.write_text(json.dumps(values))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"save_format": "gptq"},
        {"save_format": "packed"},
        {"kind": "mixtral"},
        {"save_format": "modelopt", "scheme": "nvfp4"},
    ],
    ids=str,
)
def test_auto_and_model_classes(options, enabled, tmp_path):
    expected = saved(tmp_path, **options)
    for model in (
        AutoModelForCausalLM.from_pretrained(tmp_path),
        type(expected).from_pretrained(pretrained_model_name_or_path=str(tmp_path), device_map="cpu"),
    ):
        assert_same_layers(model, expected)
        assert torch.equal(logits(model), logits(expected))


def test_keywords_and_the_class_take_effect(enabled, tmp_path):
    saved(tmp_path)
    model, info = AutoModel.from_pretrained(
        tmp_path, dtype=torch.float16, rms_norm_eps=0.5, attn_implementation="eager", output_loading_info=True
    )
    assert type(model) is transformers.LlamaModel and quantized_layers(model) and not info["missing_keys"]
    assert (model.dtype, model.norm.variance_epsilon, model.config._attn_implementation) == (
        torch.float16,
        0.5,
        "eager",
    )


def test_a_pipeline(enabled, tmp_path):
    expected = saved(tmp_path)
    add_tokenizer(tmp_path)
    pipe = transformers.pipeline("text-generation", model=str(tmp_path), device="cpu")
    assert_same_layers(pipe.model, expected)
    prompt = pipe.tokenizer("a b", return_tensors="pt").input_ids
    (found,) = pipe("a b", do_sample=False, max_new_tokens=4, return_tensors=True)
    assert found["generated_token_ids"] == expected.generate(prompt, do_sample=False, max_new_tokens=4)[0].tolist()


def test_it_can_be_undone(enabled, tmp_path):
    pytest.importorskip("compressed_tensors")
    saved(tmp_path)
    qlinear.disable()
    assert not quantized_layers(AutoModelForCausalLM.from_pretrained(tmp_path))


def test_what_is_not_for_qlinear_loads_as_before(enabled, tmp_path):
    float_model().save_pretrained(tmp_path)
    assert not hasattr(AutoModelForCausalLM.from_pretrained(tmp_path), "hf_quantizer")
    assert quantized_layers(
        AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=qlinear.QuantizationConfig())
    )
    with pytest.raises(OSError, match="nowhere"):
        transformers.LlamaForCausalLM.from_pretrained(tmp_path / "nowhere")


def test_a_variant_that_qlinear_refuses_is_left_to_transformers(enabled, tmp_path):
    saved(tmp_path, "gptq")
    for path in (tmp_path / "config.json", *tmp_path.glob("quantize_config.json")):
        edit(path, lambda values: values.get("quantization_config", values).update(bits=3))
    with pytest.warns(UserWarning, match="left to transformers, since .*bits is 3"), pytest.raises(ImportError):
        AutoModelForCausalLM.from_pretrained(tmp_path)


@pytest.mark.parametrize("loader", ["qlinear", "auto", "class", "peft"])
def test_an_adapters_folder_loads_with_its_base(loader, enabled, tmp_path):
    bare = saved(tmp_path / "base")
    expected = adapter_for(tmp_path / "base", tmp_path / "adapter")
    owners = {"qlinear": qlinear, "auto": AutoModelForCausalLM, "class": transformers.LlamaForCausalLM}
    owner = owners.get(loader) or pytest.importorskip("peft").AutoPeftModelForCausalLM
    model = owner.from_pretrained(str(tmp_path / "adapter"))
    assert len(quantized_layers(model)) == len(quantized_layers(bare))
    torch.testing.assert_close(logits(model), logits(expected), rtol=0, atol=0.02)
    assert not torch.allclose(logits(model), logits(bare), atol=0.1)


def test_an_adapters_float_base_is_quantized_as_asked(tmp_path):
    float_model().save_pretrained(tmp_path / "base")
    adapter_for(tmp_path / "base", tmp_path / "adapter")
    model = qlinear.from_pretrained(tmp_path / "adapter", "w8a16", group_size=32, dtype=torch.float16)
    assert {layer.scheme.group_size for layer in quantized_layers(model).values()} == {32}
    assert model.active_adapters() == ["default"] and model.dtype == torch.float16


@pytest.mark.parametrize(
    ("base", "cause"),
    [
        (None, "base_model_name_or_path is empty"),
        ("moved", "is an adapter for .*moved, but"),
        ("adapter", "an adapter too"),
    ],
)
def test_an_adapter_without_a_base_is_refused(base, cause, tmp_path):
    saved(tmp_path / "base")
    adapter_for(tmp_path / "base", tmp_path / "adapter")
    name = base and str(tmp_path / base)
    edit(tmp_path / "adapter" / "adapter_config.json", lambda values: values.update(base_model_name_or_path=name))
    with pytest.raises((OSError, ValueError), match=cause):
        qlinear.from_pretrained(tmp_path / "adapter")
