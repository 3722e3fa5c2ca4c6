"""Each family of decoders, through every way of generating."""

import copy
import os
import warnings

import pytest
import torch
import transformers

import qlinear
from acceleration.twins import PADDED, assert_follows, generate, programs_of
from architectures import CLASSES, SIZE_OF, tiny_model
from tiny_checkpoints import TOKENS, distance

pytestmark = pytest.mark.filterwarnings(
    "error:qlinear", "ignore:qlinear. accelerate gains nothing", "ignore:qlinear. (these weights|.* stay separate)"
)

WINDOW = {"sliding_window": 6}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 16, "long_factor": [4.0] * 16, "rope_theta": 1e4}
DECODERS = {
    "LlamaForCausalLM": {"num_key_value_heads": 2},
    "MistralForCausalLM": WINDOW,
    "Qwen2ForCausalLM": {},
    "Qwen3ForCausalLM": {"num_key_value_heads": 1},
    "Qwen3MoeForCausalLM": {},
    "Qwen3_5ForCausalLM": {},
    "Qwen3NextForCausalLM": {},
    "Gemma2ForCausalLM": WINDOW | {"attn_logit_softcapping": 1.0, "attn_implementation": "eager"},
    "Gemma3ForCausalLM": WINDOW,
    "Gemma4ForCausalLM": WINDOW,
    "Phi3ForCausalLM": {"rope_parameters": LONGROPE, "original_max_position_embeddings": 64},
    "GraniteForCausalLM": {"residual_multiplier": 0.5, "logits_scaling": 2.0},
    "OlmoForCausalLM": {"clip_qkv": 1.0},
    "Olmo3ForCausalLM": WINDOW,
    "MixtralForCausalLM": {},
    "GptOssForCausalLM": WINDOW,
    "DeepseekV3ForCausalLM": {},
    "Glm4MoeForCausalLM": {},
    "GPT2LMHeadModel": {},
    "Gemma3ForConditionalGeneration": {"text_config": WINDOW},
    "Qwen3VLForConditionalGeneration": {},
}


def lively_model(name, device, **changes):
    """With weights so large that every part matters. fp16 may flip a choice of experts, so there all are used."""
    model = tiny_model(name, **DECODERS.get(name, {}) | changes)
    if model is None:
        pytest.skip("it does not run at a tiny size")
    for module in model.modules() if device == "cuda" else ():
        vars(module).update({key: 4 for key in ("top_k", "num_experts_per_tok") if key in vars(module)})
    model = model.to(device, torch.float32 if device == "cpu" else torch.float16)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim > 1:
                parameter.normal_(0, 0.7 * parameter.shape[-1] ** -0.5)
            else:
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
    model.generation_config.eos_token_id, model.generation_config.pad_token_id = None, 0
    return model


class Collector(list):
    put, end = list.append, lambda self: None


@pytest.mark.parametrize("name", DECODERS)
def test_every_way_of_generating(name, device, steps, short_spans):
    plain = lively_model(name, device)
    qlinear.quantize_model(plain, "w4a16")
    fast = qlinear.accelerate(copy.deepcopy(plain))
    assert_follows(plain, generate(fast, mask=PADDED, max_new_tokens=20), PADDED)
    assert len(steps) == 19
    assert any("decoder_attend" in program.source for program in programs_of(fast))

    assert_follows(plain, generate(fast, do_sample=True, temperature=2.0))
    streamer, length = Collector(), TOKENS.shape[1] + 4
    enough = [lambda tokens, _: torch.full_like(tokens[:, 0], tokens.shape[1] >= length, dtype=torch.bool)]
    stopped = generate(fast, mask=PADDED, streamer=streamer, stopping_criteria=enough)
    assert_follows(plain, stopped, PADDED)
    assert torch.equal(torch.stack(streamer[1:], 1), stopped.sequences[:, -4:].cpu())

    beams = [generate(one, mask=PADDED, num_beams=3, output_scores=True).sequences_scores for one in (plain, fast)]
    torch.testing.assert_close(*beams, rtol=1e-5 if device == "cpu" else 2e-2, atol=0)


@pytest.mark.parametrize("attention", ["default", "eager"])
@pytest.mark.parametrize("name", CLASSES if os.environ.get("QLINEAR_ALL_DECODERS") else ["MambaForCausalLM"])
def test_any_decoder_is_served_rightly_or_not_at_all(name, attention, short_spans, monkeypatch):
    """All of them take about six minutes on two cores. Run them for each new release of transformers."""
    for key in ("sliding_window", "attention_chunk_size"):
        monkeypatch.setitem(SIZE_OF, key, 6)
    model = lively_model(name, "cpu")
    if attention == "eager":
        model.set_attn_implementation("eager")
    try:
        expected = generate(model, mask=PADDED, max_new_tokens=16)
    except Exception:
        pytest.skip("it does not generate at a tiny size")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = generate(qlinear.accelerate(model), mask=PADDED, max_new_tokens=16)
    assert distance(torch.stack(found.logits), torch.stack(expected.logits)) < 1e-4


@pytest.mark.parametrize("name", ["Qwen3MoeForCausalLM", "GptOssForCausalLM"])
def test_float_experts(name, device, steps):
    plain = lively_model(name, device)
    assert_follows(plain, generate(qlinear.accelerate(copy.deepcopy(plain))))
    assert len(steps) == 5


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "Qwen3ForCausalLM", "Gemma3ForCausalLM", "Phi3ForCausalLM"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_no_op_of_torchs_is_left_within_a_block(name, dtype):
    """One would break the chain of dependent launches."""

    def kernels(layers):
        types = {"layer_types": ["full_attention"] * layers} if "Gemma" in name or "Qwen" in name else {}
        fast = qlinear.accelerate(lively_model(name, "cpu", num_hidden_layers=layers, **types).to(dtype))
        generate(fast)
        ops = [part.partition(".")[0] for part in programs_of(fast)[-1].source.split("torch.ops.aten.")[1:]]
        return [op for op in ops if op not in ("reshape", "transpose", "unsqueeze", "slice", "chunk", "contiguous")]

    assert kernels(1) == kernels(3)


def test_a_rotation_that_changes_with_the_length(device, steps, recordings):
    dynamic = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    for name, changes in [
        ("Phi3ForCausalLM", {"original_max_position_embeddings": 8}),
        ("LlamaForCausalLM", {"rope_parameters": dynamic, "max_position_embeddings": 14}),
    ]:
        plain = lively_model(name, device, **changes)
        fast = qlinear.accelerate(copy.deepcopy(plain))
        expected = generate(plain)
        forced = lambda row, text: [int(expected.sequences[row, len(text)])]  # noqa: E731, B023
        found = generate(fast, prefix_allowed_tokens_fn=forced)
        torch.testing.assert_close(found.logits, expected.logits, rtol=0, atol=1e-4 if device == "cpu" else 0.02)
        generate(fast)
    assert (len(steps), len(recordings)) == (4 * 5, 2 * 2)


def test_the_text_after_an_image(device, steps, recordings):
    vision = {"out_hidden_size": 128, "deepstack_visual_indexes": [0], "patch_size": 4, "num_position_embeddings": 16}
    plain = lively_model("Qwen3VLForConditionalGeneration", device, vision_config=vision, image_token_id=120)
    fast = qlinear.accelerate(copy.deepcopy(plain))
    for rows, columns in ((4, 4), (2, 6)):
        tokens = torch.tensor([[5, *[120] * (rows * columns // 4), 7, 8, 9]])
        image = {
            "pixel_values": torch.randn(rows * columns, 3 * 2 * 4 * 4, device=device, dtype=plain.dtype),
            "image_grid_thw": torch.tensor([[1, rows, columns]], device=device),
            "mm_token_type_ids": (tokens == 120).int().to(device),
        }
        expected = generate(plain, tokens, **image)
        forced = lambda row, text: [int(expected.sequences[row, len(text)])]  # noqa: E731, B023
        found = generate(fast, tokens, **image, prefix_allowed_tokens_fn=forced)
        torch.testing.assert_close(found.logits, expected.logits, rtol=0, atol=1e-4 if device == "cpu" else 0.02)
    assert (len(steps), len(recordings)) == (2 * 5, 1)


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "Qwen3MoeForCausalLM"])
def test_adapters_take_effect_and_can_be_switched(name, device, steps, tmp_path):
    peft = pytest.importorskip("peft")
    base = lively_model(name, device)
    qlinear.quantize_model(base, "w4a16")
    plain = peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)).eval()
    fast = qlinear.accelerate(copy.deepcopy(plain))
    adapted = generate(fast)
    assert_follows(plain, adapted)
    with plain.disable_adapter(), fast.disable_adapter():
        assert_follows(plain, bare := generate(fast))
    assert len(steps) == 2 * 5 and not torch.allclose(bare.logits[0], adapted.logits[0], atol=0.05)
    assert_follows(plain, generate(fast))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        fast.save_pretrained(tmp_path, save_embedding_layers=False)
    torch.testing.assert_close(
        peft.load_peft_weights(tmp_path, device), peft.get_peft_model_state_dict(plain, save_embedding_layers=False)
    )


def test_an_encoder_and_decoder_is_left_alone():
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(num_layers=1, d_model=16, d_ff=16))
    with pytest.warns(UserWarning, match="T5ForConditionalGeneration is not a transformers decoder"):
        assert qlinear.accelerate(model) is model
    assert "forward" not in vars(model)
    with pytest.raises(TypeError, match="transformers model"):
        qlinear.accelerate("a-name")
