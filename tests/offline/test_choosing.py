"""Every way of quantizing chooses the same layers."""

import warnings

import pytest
import torch
import transformers

import qlinear
from architectures import run, tiny_model
from qlinear.cli import main
from qlinear.models.rules import load_rules
from qlinear.models.targets import select_layers
from tiny_checkpoints import add_tokenizer, distance, failure, float_model, logits, quantized_layers


def every_route(model, path, scheme="w8a16", **choice):
    """Each quantized layer's scheme, on which all routes must agree."""
    model.save_pretrained(path / "in")
    qlinear.quantize_checkpoint(path / "in", path / "out", scheme, **choice)
    config = qlinear.QuantizationConfig(scheme, **choice)
    others = [
        qlinear.from_pretrained(path / "out"),
        qlinear.from_pretrained(path / "in", scheme, **choice),
        type(model).from_pretrained(path / "in", quantization_config=config),
    ]
    qlinear.quantize_model(model, scheme, **choice)
    chosen = {name: layer.scheme.name for name, layer in quantized_layers(model).items()}
    for other in others:
        assert {name: layer.scheme.name for name, layer in quantized_layers(other).items()} == chosen
        assert distance(run(other), run(model)) < 0.03
    return chosen


@pytest.mark.parametrize(
    ("name", "blocks"),
    [
        ("GPTNeoXForCausalLM", "gpt_neox.layers."),
        ("Qwen2MoeForCausalLM", "model.layers."),
        ("LlavaForConditionalGeneration", "model.language_model.layers."),
        ("Qwen3_5ForConditionalGeneration", "model.language_model.layers."),
        ("LlamaForSequenceClassification", "model.layers."),
        ("BertForMaskedLM", "bert.encoder.layer."),
        ("BartForConditionalGeneration", ("model.encoder.layers.", "model.decoder.layers.")),
    ],
)
def test_only_the_blocks_are_quantized(tmp_path, name, blocks):
    chosen = every_route(tiny_model(name, pad_token_id=1), tmp_path)
    assert all(layer.startswith(blocks) and not layer.endswith("gate") for layer in chosen)
    assert all(
        any(layer.startswith(one) for layer in chosen) for one in ([blocks] if isinstance(blocks, str) else blocks)
    )


def test_naming_a_layer_quantizes_it(tmp_path):
    chosen = every_route(tiny_model("LlavaForConditionalGeneration"), tmp_path, include=["lm_head", "*_projector"])
    assert {"lm_head", "model.multi_modal_projector.linear_1"} < chosen.keys()
    assert not any("vision_tower" in name for name in chosen)


def test_a_config_file_and_the_names_in_the_files_work_everywhere(tmp_path):
    (tmp_path / "layers.toml").write_text('scheme = "w8a16"\n[[layers]]\nmatch = ["w2", "lm_head"]\nscheme = "w4a16"')
    chosen = every_route(tiny_model("MixtralForCausalLM"), tmp_path, tmp_path / "layers.toml", skip="experts.1")
    assert chosen["lm_head"] == chosen["model.layers.0.mlp.experts.2.down_proj"] == "w4a16"
    assert chosen["model.layers.0.mlp.experts.2.up_proj"] == "w8a16" and len(chosen) == 1 + 2 * (4 + 9)


def test_a_layer_that_the_model_writes_to_stays_float(tmp_path):
    chosen = every_route(tiny_model("RwkvForCausalLM"), tmp_path)
    assert "rwkv.blocks.0.attention.key" in chosen and "rwkv.blocks.0.attention.output" not in chosen


def test_only_surprises_are_reported_while_loading(tmp_path):
    def said(name):
        tiny_model(name).save_pretrained(tmp_path / name)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            qlinear.from_pretrained(tmp_path / name, "w4a16")
        return [str(one.message) for one in caught if "qlinear" in str(one.message)]

    assert not said("Qwen2MoeForCausalLM")
    (notice,) = said("LlavaForConditionalGeneration")
    assert "name it in include" in notice and "vision_tower" in notice


def test_tokens_can_be_added_unless_the_head_is_quantized():
    model, whole = float_model(), float_model()
    qlinear.quantize_model(model)
    before = logits(model)
    model.resize_token_embeddings(104)
    assert distance(logits(model)[..., :96], before) < 1e-5
    qlinear.quantize_model(whole, include="lm_head")
    for keywords in ({"new_num_tokens": 104}, {"pad_to_multiple_of": 64}):
        with pytest.raises(ValueError, match="skip="):
            whole.resize_token_embeddings(**keywords)
    assert whole.get_input_embeddings().num_embeddings == whole.config.vocab_size == 96


def test_generate_takes_the_flags_of_quantize(tmp_path, capsys):
    float_model().save_pretrained(tmp_path / "in")
    add_tokenizer(tmp_path / "in")
    choice = ["--scheme", "w4a16", "--group-size", "64", "--skip", "mlp", "--include", "lm_head", "--device", "cpu"]
    main(["quantize", str(tmp_path / "in"), str(tmp_path / "out"), *choice])
    model = qlinear.from_pretrained(tmp_path / "out")
    assert len(quantized_layers(model)) == 9
    capsys.readouterr()
    main(["generate", str(tmp_path / "in"), "--prompt", "t5 t9", "--max-new-tokens", "8", *choice])
    tokens = model.generate(torch.tensor([[5, 9]]), max_new_tokens=8)[0, 2:]
    assert capsys.readouterr().out.split() == [f"t{token}" for token in tokens.tolist()]
    assert "needs --scheme" in failure("generate", tmp_path / "in", "--prompt", "t5", "--skip", "mlp")


@pytest.mark.parametrize(
    ("name", "taken", "spared"),
    [
        ("FunnelForSequenceClassification", "funnel.encoder.blocks.0.0.ffn.linear_1", "classifier.linear_out"),
        ("XLMWithLMHeadModel", "transformer.attentions.0.q_lin", "pred_layer.proj"),
        ("PerceiverModel", "encoder.self_attends.0.mlp.dense1", "encoder.cross_attention.mlp.dense1"),
        ("MgpstrForSceneTextRecognition", "mgp_str.encoder.blocks.0.attn.qkv", "char_head"),
    ],
)
def test_blocks_are_found_in_other_arrangements(name, taken, spared):
    with torch.device("meta"):
        model = (kind := getattr(transformers, name))(kind.config_class())
    selection = select_layers(model, load_rules("w4a16"))
    assert taken in selection.choices() and spared in selection.skipped


def test_nan_in_a_weight_that_stays_float_is_refused(tmp_path):
    (model := float_model()).model.norm.weight.data[3] = torch.nan
    model.save_pretrained(tmp_path)
    for quantize in (lambda: qlinear.quantize_model(model), lambda: qlinear.from_pretrained(tmp_path, "w4a16")):
        with pytest.raises(ValueError, match=r"model\.norm\.weight holds NaN"):
            quantize()
