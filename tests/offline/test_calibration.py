"""Efforts, a model's own text, encoder-decoder models, and resuming."""

import os

import pytest
import torch
import transformers
from torch import nn

import qlinear
from architectures import tiny_model
from qlinear.cli import main
from qlinear.offline import calibrate, quantize
from qlinear.offline.sensitivity import sensitivities
from qlinear.offline.streams import Stream, hidden_of
from qlinear.offline.watching import input_and_sums
from tiny_checkpoints import CONFIGS, add_tokenizer, assert_same_layers, distance, failure, float_model

pytestmark = pytest.mark.filterwarnings("ignore:qlinear")

WINDOWS = torch.randint(3, 96, (64, 16), generator=torch.Generator().manual_seed(0))
TEXT = [" ".join(f"t{token}" for token in WINDOWS.flatten())]
CALIBRATED = {"calibration": TEXT, "samples": 64, "seq_len": 16, "device": "cpu"}


@pytest.fixture
def saved(tmp_path, monkeypatch):
    def save(model):
        model.save_pretrained(tmp_path / "in")
        tokenizer = add_tokenizer(tmp_path / "in")
        # For some architectures, transformers would read the tokenizer's file as one of their own kind.
        monkeypatch.setattr(quantize, "load_tokenizer", lambda *_, **__: tokenizer)
        return model.float().eval()

    return save


@pytest.fixture
def quantized(tmp_path):
    def run(out, scheme="w4a16", **options):
        summary = qlinear.quantize_checkpoint(tmp_path / "in", tmp_path / out, scheme, **{"device": "cpu"} | options)
        return summary, qlinear.from_pretrained(tmp_path / out, dtype=torch.float32)

    return run


@torch.no_grad()
def error(model, original, tokens=WINDOWS):
    inputs = {"input_ids": tokens} | ({"labels": tokens} if original.config.is_encoder_decoder else {})
    return distance(model(**inputs).logits, original(**inputs).logits)


@pytest.mark.parametrize("kind", CONFIGS)
def test_the_best_effort_beats_the_default_on_the_same_text(saved, quantized, device, kind):
    # Experts are calibrated alike at both, and where a token uses all four, no rounding can change its choice.
    every_expert = {"num_experts_per_tok": 4} if "num_experts_per_tok" in CONFIGS[kind] else {}
    original = saved(float_model(kind, **every_expert))
    options = CALIBRATED | {"group_size": 64, "device": device, "skip": ["experts"] * bool(every_expert)}
    (_, usual), (summary, best) = (quantized(effort, effort=effort, **options) for effort in ("default", "best"))
    assert "gradients failed" not in str(summary)
    assert error(best, original) < error(usual, original)


def test_an_effort_sets_the_amount_of_text(saved, quantized):
    saved(float_model())
    for effort, count in (("fast", 32), ("default", 128), ("best", 512)):
        summary, _ = quantized(effort, calibration=TEXT, effort=effort, seq_len=64)
        assert f"16 x 64 tokens, not {count} x 64" in str(summary)


def test_efforts_that_make_no_sense_are_refused(saved, quantized, tmp_path):
    saved(float_model())
    assert "need --calibration" in failure("quantize", tmp_path / "in", tmp_path / "out", "--effort", "best")
    for options, cause in (({"effort": "best"}, "need calibration"), (CALIBRATED | {"effort": "max"}, "not 'max'")):
        with pytest.raises(ValueError, match=cause):
            quantized("out", **options)


def test_a_block_without_a_backward_pass_gets_the_default_effort(saved, quantized, monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("no derivative")

    saved(float_model())
    monkeypatch.setattr(torch.autograd, "grad", refuse)
    summary, model = quantized("best", effort="best", **CALIBRATED)
    assert str(summary).count("gradients failed (no derivative)") == 1
    assert_same_layers(model, quantized("default", **CALIBRATED)[1])


class Block(nn.Module):
    def __init__(self, join):
        super().__init__()
        self.first, self.second, self.join = nn.Linear(8, 8), nn.Linear(8, 8), join

    def forward(self, x):
        return self.second(self.join(self.first(x), x))


@pytest.mark.parametrize(
    ("join", "has_residual"),
    [
        (lambda y, x: x + nn.functional.dropout(y.view(y.shape), training=False).to(x.dtype), True),
        (lambda y, x: y.add_(x).relu_(), True),
        (lambda y, x: x.add_(y), True),
        (lambda y, x: x + 0.5 * y, False),
        (lambda y, x: y.relu_() + x, False),
        (lambda y, x: y + x.expand(3, -1, -1, -1), False),
    ],
)
@torch.no_grad()
def test_a_layer_answers_for_what_is_added_to_its_output(join, has_residual):
    block, x = Block(join), torch.randn(2, 5, 8)
    seen, sums = input_and_sums(block, ["first"], Stream(x, [((), {})]))
    assert torch.equal(seen, x) and torch.equal(sums["first"], block.first(x) + has_residual * x)


def test_sensitivity_is_the_fisher_information_of_the_blocks_relative_error():
    block, x = Block(lambda y, _: y.mul_(2)).requires_grad_(False), torch.randn(1, 1, 8).expand(4, 5000, 8)
    (found,) = sensitivities(block, ["first"], [Stream(x, [((), {})])])["first"].fisher
    jacobian = 2 * block.second.weight * x[0, 0].norm() / block(x[0, 0]).norm()
    assert distance(found / 20_000, jacobian.T @ jacobian) < 0.05


@pytest.mark.parametrize("is_quantized", [False, True])
def test_a_model_calibrates_on_its_own_text(saved, quantized, tmp_path, capsys, device, is_quantized):
    original = saved(float_model())
    original.generation_config.update(top_k=1, do_sample=True, eos_token_id=list(range(96)))  # which must not count
    original.generation_config.save_pretrained(tmp_path / "in")
    if is_quantized:
        quantized("fp8", "fp8-channel")
        (tmp_path / "in").rename(tmp_path / "float"), (tmp_path / "fp8").rename(tmp_path / "in")
    summary, rounded = quantized("rounded")
    assert "--calibration self" in str(summary)
    state = torch.get_rng_state()
    for out in ("own", "again"):
        flags = f"--calibration self --seq-len 32 --device {device}".split()
        main(["quantize", str(tmp_path / "in"), str(tmp_path / out), *flags])
    assert "--calibration self" not in capsys.readouterr().out and torch.equal(torch.get_rng_state(), state)
    assert_same_layers(own := qlinear.from_pretrained(tmp_path / "own"), qlinear.from_pretrained(tmp_path / "again"))
    assert error(own, original) < 0.95 * error(rounded, original)


def t5(layers=2):
    config = transformers.T5Config(
        vocab_size=96, d_model=64, d_ff=128, d_kv=32, num_layers=layers, num_heads=2, decoder_start_token_id=0
    )
    return transformers.T5ForConditionalGeneration(config)


@pytest.mark.parametrize("effort", ["default", "best"])
@pytest.mark.parametrize("make", [t5, lambda: t5(1), lambda: tiny_model("BartForConditionalGeneration")])
def test_an_encoder_decoder_is_calibrated_throughout(saved, quantized, make, effort):
    original = saved(make())
    (plain, rounded), (summary, model) = quantized("rounded"), quantized("out", effort=effort, **CALIBRATED)
    assert all(layer.output_error is not None for layer in summary.layers.values())
    assert "--calibration self" not in str(plain) and error(model, original) < 0.8 * error(rounded, original)


def gemma_with_shared_keys():
    kinds = ["sliding_attention", "full_attention"] * 2
    return tiny_model(
        "Gemma4ForCausalLM", num_hidden_layers=4, layer_types=kinds, num_kv_shared_layers=2, enable_moe_block=False
    )


@pytest.mark.parametrize("effort", ["default", "best"])
@pytest.mark.parametrize("make", [lambda: t5(3), gemma_with_shared_keys], ids=["t5", "gemma4"])
def test_the_streams_are_the_models_own_whatever_blocks_hand_on(saved, quantized, monkeypatch, tmp_path, make, effort):
    original, last, advance = saved(make()), [], Stream.advance
    original = type(original).from_pretrained(tmp_path / "in", dtype=torch.float32)
    monkeypatch.setattr(Stream, "advance", lambda stream, *rest: advance(stream, *rest) or last.append(stream.hidden))
    _, model = quantized("out", effort=effort, **CALIBRATED)
    for one, hidden in zip((original, model), last[-2:], strict=True):
        outputs = []
        block = one.get_submodule(calibrate.calibrated_lists(one)[-1])[-1]
        block.register_forward_hook(lambda _, __, result, outputs=outputs: outputs.append(hidden_of(result)))
        one(input_ids=WINDOWS, labels=WINDOWS)
        assert distance(hidden, outputs[0]) < 1e-4


@pytest.mark.parametrize(
    ("make", "text", "cause"),
    [(t5, "self", "writes no text of its own"), (lambda: whisper(), TEXT, "blocks take text")],
)
def test_what_cannot_be_calibrated_is_refused_by_a_dry_run(saved, tmp_path, make, text, cause):
    saved(make())
    with pytest.raises(ValueError, match=cause):
        qlinear.quantize_checkpoint(tmp_path / "in", tmp_path / "out", calibration=text, dry_run=True)


def whisper():
    sizes = {"d_model": 48, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64, "encoder_layers": 1, "decoder_layers": 1}
    return transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**sizes))


@pytest.fixture
def interrupt(quantized, monkeypatch):
    """Stops a run in its second block. Returns a list, which gets the blocks that are calibrated from then on."""

    def run(*arguments, **options):
        calls, usual = [], calibrate.calibrate_block

        def counting(*given):
            calls.append(given[0])
            if len(calls) == 2 and is_first:
                raise KeyboardInterrupt
            return usual(*given)

        monkeypatch.setattr(calibrate, "calibrate_block", counting)
        is_first = True
        with pytest.warns(UserWarning, match="Run the same again to resume"), pytest.raises(KeyboardInterrupt):
            quantized(*arguments, **options)
        is_first = False
        calls.clear()
        return calls

    return run


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize(
    ("kind", "scheme", "options"),
    [
        ("llama", "w4a16-asym", {"effort": "best", "kv_cache": "fp8"}),
        ("qwen3_moe", "fp8-tensor", {}),
        ("llama", "mxfp4", {}),
        ("gpt2", "nvfp4", {"calibration": "self", "samples": 8}),
    ],
)
def test_an_interrupted_run_resumes_to_the_same_files(
    saved, quantized, interrupt, tmp_path, kind, scheme, options, exists
):
    saved(float_model(kind))
    quantized("whole", scheme, **CALIBRATED | options)
    if exists:
        (tmp_path / "out").mkdir()
    calls = interrupt("out", scheme, **CALIBRATED | options)
    assert not (tmp_path / "out" / "config.json").exists()
    summary, _ = quantized("out", scheme, **CALIBRATED | options)
    assert len(calls) == 1 and "Resumed after 1 finished" in str(summary) and not [*tmp_path.rglob("*.partial")]
    assert len({(tmp_path / out / "model.safetensors").read_bytes() for out in ("whole", "out")}) == 1


@pytest.mark.parametrize("change", [{"effort": "best"}, {"group_size": 32}, {"calibration": [TEXT[0][3:]]}, {}])
def test_nothing_is_resumed_once_anything_has_changed(saved, quantized, interrupt, tmp_path, change):
    saved(float_model())
    calls = interrupt("out", **CALIBRATED)
    if not change:
        os.utime(tmp_path / "in" / "model.safetensors", (0, 0))
    summary, _ = quantized("out", **CALIBRATED | change)
    assert len(calls) == 2 and not summary.resumed and not [*tmp_path.rglob("*.partial")]


def test_runs_into_other_folders_leave_the_progress_alone(saved, quantized, interrupt):
    saved(float_model())
    interrupt("x" * 200 + "a", **CALIBRATED)
    quantized("x" * 200 + "b", **CALIBRATED)
    assert quantized("x" * 200 + "a", **CALIBRATED)[0].resumed
