import copy
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn

import qlinear
from architectures import run, tiny_model
from qlinear import QuantLinear
from tiny_checkpoints import (
    TOKENS,
    Folder,
    as_gptq,
    distance,
    failure,
    float_model,
    gptq_config,
    logits,
    quantized_layers,
)

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings(
    "error:qlinear",
    "error:Found missing adapter keys",
    "error:Unsupported layer type",
    "ignore:qlinear.*FP8 activations need",
    "ignore:qlinear.*computes with QuantLinear.weight",  # as DoRA does
    "ignore:qlinear.*these weights stay float.*conv1d",
    "ignore:qlinear.*these weights stay float.*visual",
    "ignore:The following (rank|alpha)_pattern keys",
)


def load(path, device, scheme=None, **keywords):
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    return qlinear.from_pretrained(path, scheme, device_map=device, dtype=dtype, **keywords)


def gptq_folder(path, kind="llama"):
    return Folder.quantized(path, gptq_config(), as_gptq, kind=kind)


def lora(**options):
    return peft.LoraConfig(**{"r": 8, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | options)


def loss_of(model):
    tokens = TOKENS.to(model.device)
    return model(input_ids=tokens, labels=tokens).loss


def train(model, steps):
    optimizer = torch.optim.Adam([one for one in model.parameters() if one.requires_grad], lr=5e-3)
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := loss_of(model)).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def gradient(model):
    loss_of(model).backward()
    return torch.cat([one.grad.flatten().float().cpu() for one in model.parameters() if one.requires_grad])


def test_the_loss_falls_in_every_scheme(tmp_path, device, scheme):
    float_model().save_pretrained(tmp_path)
    model = load(tmp_path, device, scheme)
    layers, before = quantized_layers(model), logits(model)
    tuned = peft.get_peft_model(model, lora())
    assert all(hasattr(model.get_submodule(name), "lora_A") for name in layers)
    assert all(type(layer) is QuantLinear for layer in layers.values())
    losses = train(tuned, 12)
    assert losses[-1] < 0.75 * losses[0]
    with tuned.disable_adapter():
        assert torch.equal(logits(tuned), before)
    assert torch.equal(logits(tuned.unload()), before)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_gradients_are_those_of_the_same_weights_as_floats(tmp_path, device, kind):
    twin = peft.get_peft_model(gptq_folder(tmp_path / "base", kind).twin, lora(init_lora_weights=False))
    twin.save_pretrained(tmp_path / "adapter")
    tuned = peft.PeftModel.from_pretrained(load(tmp_path / "base", device), tmp_path / "adapter", is_trainable=True)
    assert distance(gradient(tuned.eval()), gradient(twin.eval())) < (1e-5 if device == "cpu" else 0.05)


@pytest.mark.parametrize(
    ("kind", "targets"),
    [
        ("llama", None),
        ("llama", "all-linear"),
        ("gpt2", None),
        ("gpt2", "all-linear"),
        ("qwen3_moe", ["q_proj", "v_proj"]),
        ("qwen3_moe", "all-linear"),
        ("mixtral", "all-linear"),
    ],
)
@pytest.mark.parametrize("through", ["peft", "transformers"])
def test_adapters_save_and_reload(tmp_path, device, kind, targets, through):
    base, adapter = gptq_folder(tmp_path / "base", kind).path, tmp_path / "adapter"
    model, config = load(base, device), lora(target_modules=targets)
    before = logits(model)
    if through == "peft":
        model = peft.get_peft_model(model, config)
    else:
        model.add_adapter(config)
    train(model, 2)
    model.save_pretrained(adapter)
    expected = logits(model.eval())
    assert distance(expected, before) > 0.02 and not (adapter / "model.safetensors").exists()
    if through == "peft":
        assert torch.equal(logits(peft.PeftModel.from_pretrained(load(base, device), adapter)), expected)
    if through == "transformers" or device == "cpu":  # PEFT widens 16-bit adapters to float32, and transformers not
        (reloaded := load(base, device)).load_adapter(adapter)
        assert torch.equal(logits(reloaded), expected)


STACKS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("Qwen3MoeForCausalLM", {}),
        ("MixtralForCausalLM", {"target_modules": ["q_proj", "w2"]}),
        ("GptOssForCausalLM", STACKS),
        ("Llama4ForCausalLM", STACKS),
        ("NemotronHForCausalLM", STACKS | {"target_parameters": ["experts.up_proj"]}),
    ],
)
def test_an_adapter_of_float_experts_loads_and_trains(tmp_path, device, name, targets):
    """Every expert is chosen, so that rounding changes no route."""
    original = tiny_model(name, num_experts_per_tok=4).float()
    original.save_pretrained(tmp_path / "base")
    before = logits(original)
    twin = peft.get_peft_model(original, lora(init_lora_weights=False, **targets))
    for key, parameter in twin.named_parameters():
        parameter.data *= 4 if "experts.lora_B" in key or "experts.base_layer.lora_B" in key else 1 - ("lora_B" in key)
    twin.save_pretrained(tmp_path / "adapter")
    model = load(tmp_path / "base", device, "w8a16")
    plain = logits(model)
    tuned = peft.PeftModel.from_pretrained(model, tmp_path / "adapter", is_trainable=True)
    assert distance(logits(tuned.eval()), logits(twin.eval())) < 0.03 < distance(logits(twin), before) / 2
    assert distance(gradient(tuned), gradient(twin)) < 0.06
    losses = train(tuned, 8)
    assert losses[-1] < 0.9 * losses[0]
    assert all(all(block.projections()) for block in model.modules() if isinstance(block, qlinear.QuantExperts))
    with tuned.disable_adapter():
        assert torch.equal(logits(tuned), plain)
    with pytest.raises(RuntimeError, match="use merge_and_unload"):
        tuned.merge_adapter()
    assert torch.equal(logits(tuned.unload()), plain)


def test_experts_take_several_adapters(tmp_path):
    tuned = peft.get_peft_model(load(gptq_folder(tmp_path, "qwen3_moe").path, "cpu"), lora(init_lora_weights=False))
    first = logits(tuned)
    tuned.add_adapter("second", lora(init_lora_weights=False))
    assert torch.equal(logits(tuned), first)
    tuned.set_adapter("second")
    assert distance(logits(tuned), first) > 0.05


def test_dropout_leaves_the_experts_out_and_says_so(tmp_path):
    base = gptq_folder(tmp_path / "base", "qwen3_moe").path
    config = lora(target_modules=["q_proj", "gate_proj", "up_proj", "down_proj"], lora_dropout=0.05)
    with pytest.warns(UserWarning, match="does not reach these experts.*leave out lora_dropout"):
        tuned = peft.get_peft_model(load(base, "cpu"), config)
    train(tuned, 2)
    tuned.save_pretrained(tmp_path / "adapter")
    assert torch.equal(
        logits(peft.PeftModel.from_pretrained(load(base, "cpu"), tmp_path / "adapter")), logits(tuned.eval())
    )


@pytest.mark.parametrize("name", ["mlp", "experts"])
def test_experts_are_not_trained_in_full(tmp_path, name):
    model = load(gptq_folder(tmp_path, "qwen3_moe").path, "cpu")
    with pytest.raises(ValueError, match=f"frozen.*layers.0.*{name}"):
        peft.get_peft_model(model, lora(target_modules=["q_proj"], modules_to_save=[name]))


def test_experts_that_peft_would_pass_over_are_reported(tmp_path):
    float_model("gpt_oss").save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match=r"does not reach these experts.*layers.0.mlp.experts.*target_parameters"):
        peft.get_peft_model(load(tmp_path, "cpu", "w8a16"), lora(target_modules=["q_proj", "down_proj"]))


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_a_quantized_head_takes_an_adapter_but_no_full_training(tmp_path):
    float_model().save_pretrained(tmp_path / "base")
    tuned = peft.get_peft_model(
        load(tmp_path / "base", "cpu", "w4a16", include="lm_head"), lora(target_modules=["lm_head"])
    )
    train(tuned, 2)
    tuned.save_pretrained(tmp_path / "adapter")
    reloaded = peft.PeftModel.from_pretrained(
        load(tmp_path / "base", "cpu", "w4a16", include="lm_head"), tmp_path / "adapter"
    )
    assert torch.equal(logits(reloaded), logits(tuned))
    with pytest.raises(ValueError, match=r"frozen: lm_head\. .*skip="):
        peft.get_peft_model(
            load(tmp_path / "base", "cpu", "w4a16", include="lm_head"), lora(modules_to_save=["lm_head"])
        )


def test_any_module_takes_adapters(device):
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 8)).to(device, torch.bfloat16)
    qlinear.quantize_model(model)
    tuned = peft.get_peft_model(model, peft.LoraConfig(target_modules=["0"]))
    tuned(torch.randn(3, 64, device=device, dtype=torch.bfloat16)).sum().backward()
    assert model[0].lora_B["default"].weight.grad.any()


@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_usual_qlora_script(tmp_path, device, checkpointing):
    base = gptq_folder(tmp_path / "base").path
    tuned = peft.get_peft_model(peft.prepare_model_for_kbit_training(load(base, device)), lora())
    arguments = transformers.TrainingArguments(
        tmp_path / "run",
        max_steps=12,
        learning_rate=1e-2,
        logging_steps=1,
        bf16=True,
        use_cpu=device == "cpu",
        gradient_checkpointing=checkpointing,
        report_to=[],
    )
    trainer = transformers.Trainer(tuned, arguments, train_dataset=[{"input_ids": x, "labels": x} for x in TOKENS])
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert losses[-1] < 0.75 * losses[0]
    reloaded = peft.PeftModel.from_pretrained(load(base, device), tmp_path / "run" / "checkpoint-12")
    assert loss_of(reloaded) < 0.75 * losses[0]


def test_a_compiled_model_has_the_same_gradients(tmp_path, device):
    tuned = peft.get_peft_model(load(gptq_folder(tmp_path).path, device), lora(init_lora_weights=False))
    torch.compiler.reset()
    compiled = torch.compile(copy.deepcopy(tuned), fullgraph=True, backend="aot_eager")
    assert distance(gradient(compiled), gradient(tuned)) < (1e-5 if device == "cpu" else 0.05)


STACKS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("safe_merge", [False, True])
@pytest.mark.parametrize(
    ("kind", "options", "is_whole"),
    [
        ("llama", {}, True),
        ("llama", {"target_modules": ["v_proj"], "use_dora": True}, False),
        ("gpt2", {}, True),
        ("gpt2", {"target_modules": ["c_proj"]}, False),
        ("qwen3_moe", {}, True),
        ("gpt_oss", STACKS, False),
        ("mixtral", STACKS | {"target_parameters": ["experts.down_proj"]}, False),
    ],
)
def test_merging_makes_the_adapted_layers_float(tmp_path, kind, options, is_whole, safe_merge):
    float_model(kind).save_pretrained(tmp_path / "base")
    tuned = peft.get_peft_model(load(tmp_path / "base", "cpu", "w8a16"), lora(init_lora_weights=False, **options))
    expected = logits(tuned.eval())
    with pytest.warns(UserWarning, match="the merged layers are now float"):
        merged = tuned.merge_and_unload(safe_merge=safe_merge)
    assert distance(logits(merged), expected) < 1e-5 and bool(quantized_layers(merged)) != is_whole
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        merged.save_pretrained(tmp_path / "merged")
        loader = transformers.AutoModelForCausalLM if is_whole else qlinear
        assert distance(logits(loader.from_pretrained(tmp_path / "merged")), expected) < 1e-5
        qlinear.quantize_checkpoint(tmp_path / "merged", tmp_path / "again", "w8a16", device="cpu")
    assert distance(logits(qlinear.from_pretrained(tmp_path / "again")), expected) < 0.05


def test_a_merge_that_fails_leaves_the_rest_quantized(tmp_path):
    tuned = peft.get_peft_model(load(gptq_folder(tmp_path).path, "cpu"), lora(init_lora_weights=False))
    count, (first, *_) = len(quantized_layers(tuned)), (one for one in tuned.parameters() if one.requires_grad)
    first.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match="NaN"):
        tuned.merge_and_unload(safe_merge=True)
    assert len(quantized_layers(tuned)) == count


def test_only_the_named_adapters_layers_are_expanded(tmp_path):
    tuned = peft.get_peft_model(load(gptq_folder(tmp_path).path, "cpu"), lora(target_modules=["q_proj"]))
    tuned.add_adapter("other", lora(target_modules=["up_proj"]))
    with pytest.raises(ValueError, match="Call merge_and_unload"):
        tuned.dequantize()
    with pytest.warns(UserWarning, match="now float"):
        left = quantized_layers(tuned.merge_and_unload(adapter_names=["other"]))
    assert len(left) == 12 and not any("up_proj" in name for name in left)


@pytest.mark.parametrize(
    "imports", ["import qlinear; assert 'peft' not in sys.modules; import peft", "import peft, qlinear"]
)
def test_peft_may_be_imported_before_or_after(imports):
    script = f"""
import sys, torch
{imports}
model = torch.nn.Sequential(qlinear.QuantLinear.from_float(torch.nn.Linear(64, 8)))
print(peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear")))
"""
    shown = subprocess.check_output([sys.executable, "-c", script], text=True, cwd=Path(qlinear.__file__).parents[1])
    assert "lora.Linear" in shown and "QuantLinear" in shown


def folder_with_an_adapter(path):
    model = float_model()
    model.save_pretrained(path)
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)).eval()
    adapted.save_pretrained(path)
    return adapted


def test_an_adapter_in_the_models_folder_takes_effect_once(tmp_path):
    expected, loaded = logits(folder_with_an_adapter(tmp_path)), load(tmp_path, "cpu", "w8a16")
    assert distance(logits(loaded), expected) < 0.03
    with pytest.raises(ValueError, match="would switch off"):
        peft.get_peft_model(loaded, lora())
    with pytest.raises(ValueError, match="only that would be saved"):
        loaded.save_pretrained(tmp_path / "out")
    assert distance(logits(loaded), expected) < 0.03
    loaded.load_adapter(str(tmp_path))
    assert distance(logits(loaded), expected) < 0.03


def test_the_weights_alone_are_saved_once_that_adapter_is_dropped(tmp_path):
    folder_with_an_adapter(tmp_path)
    (model := load(tmp_path, "cpu", "w8a16", group_size=64)).delete_adapter("checkpoint")
    model.save_pretrained(tmp_path / "out")
    assert torch.equal(logits(load(tmp_path / "out", "cpu")), logits(model))


@pytest.mark.parametrize("command", ["quantize", "pack"])
def test_commands_do_not_leave_an_adapter_out(tmp_path, command):
    folder_with_an_adapter(tmp_path / "in")
    assert "merge_and_unload" in failure(command, tmp_path / "in", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("through", ["peft", "transformers"])
def test_a_text_adapter_takes_effect_or_is_refused(tmp_path, through):
    def adapted(model):
        if through == "peft":
            return peft.PeftModel.from_pretrained(model, tmp_path / "adapter")
        model.load_adapter(str(tmp_path / "adapter"))
        return model

    tiny_model("Qwen3_5ForConditionalGeneration").float().save_pretrained(tmp_path / "base")
    text = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    tuned = peft.get_peft_model(text, lora(target_modules=["down_proj"], init_lora_weights=False)).eval()
    tuned.save_pretrained(tmp_path / "adapter")

    whole = load(tmp_path / "base", "cpu", "w8a16")
    before = run(whole)
    with pytest.raises(ValueError, match="model_class=AutoModelForCausalLM"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Found missing adapter keys")
        adapted(whole)
    assert torch.equal(run(whole), before) and distance(before, run(tuned)) > 0.1
    with pytest.warns(UserWarning, match="does not use some tensors.*visual"):
        chosen = load(tmp_path / "base", "cpu", "w8a16", model_class=transformers.AutoModelForCausalLM)
    assert distance(run(adapted(chosen)), run(tuned)) < 0.03
    tuned.save_pretrained(tmp_path / "base")
    with pytest.raises(ValueError, match="model_class=AutoModelForCausalLM"):
        load(tmp_path / "base", "cpu")


def test_an_adapters_own_layers_are_not_quantized():
    tuned = peft.get_peft_model(float_model(), lora(init_lora_weights=False))
    expected, report = logits(tuned), qlinear.quantize_model(tuned, "w8a16")
    assert len(report.converted) == 14 and all(name.endswith(".base_layer") for name in report.converted)
    assert distance(logits(tuned), expected) < 0.03


def test_the_model_within_a_peft_model_is_saved_only_once_unloaded(tmp_path):
    model = float_model()
    qlinear.quantize_model(model, "w4a16", group_size=64)
    expected, adapted = logits(model), peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
    with pytest.raises(ValueError, match="PEFT has wrapped"):
        model.save_pretrained(tmp_path / "wrapped")
    adapted.unload().save_pretrained(tmp_path / "plain")
    assert torch.equal(logits(load(tmp_path / "plain", "cpu")), expected)
