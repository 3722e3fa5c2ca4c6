import contextlib
import hashlib
import itertools
import json
import re
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import qlinear
from helpers import make_case
from qlinear.cli import main
from tiny_checkpoints import (
    CONFIGS,
    FIRST,
    Folder,
    as_gptq,
    assert_same_layers,
    distance,
    float_model,
    gptq_config,
    logits,
    quantized_layers,
)

pytestmark = pytest.mark.filterwarnings("error:qlinear", "ignore:qlinear.*FP8 activations need")
VERSION_1 = Path(__file__).parents[1] / "data" / "packed-v1"


def quantized(kind="llama", scheme="w4a16", **options):
    model = float_model(kind)
    qlinear.quantize_model(model, scheme, **options)
    return model


def settings_in(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def check_reload(model, folder, **keywords):
    model.save_pretrained(folder, **keywords)
    again = qlinear.from_pretrained(folder, device_map=model.device)
    assert_same_layers(again, model)
    assert torch.equal(logits(again), logits(model))


def test_every_scheme_saves_as_compressed_tensors(tmp_path, device, scheme):
    model = float_model(intermediate_size=256)
    model.save_pretrained(tmp_path / "float")
    model = qlinear.from_pretrained(tmp_path / "float", scheme, device_map=device, dtype=torch.bfloat16)
    check_reload(model, tmp_path / "out", max_shard_size="100KB")
    assert settings_in(tmp_path / "out")["quant_method"] == "compressed-tensors"


@pytest.mark.parametrize("original_names", [True, False])
@pytest.mark.parametrize("kind", CONFIGS)
def test_architectures_keep_the_names_of_their_checkpoints(tmp_path, kind, original_names):
    float_model(kind).save_pretrained(tmp_path / "float")
    unread = kind in ("gpt2", "gpt_oss", "falcon")
    with pytest.warns(UserWarning, match="plain transformers") if unread else contextlib.nullcontext():
        check_reload(quantized(kind, group_size=64), tmp_path / "out", save_original_format=original_names)
    before, after = (
        {name.rpartition(".")[0] for name in load_file(tmp_path / part / "model.safetensors")}
        for part in ("float", "out")
    )
    if kind == "gpt_oss":  # whose float checkpoints stack their experts
        stacks = {f"model.layers.{layer}.mlp.experts" for layer in range(2)}
        assert stacks < before
        singles = itertools.product(stacks, range(4), ("gate_proj", "up_proj", "down_proj"))
        before = before - stacks | {f"{stack}.{index}.{projection}" for stack, index, projection in singles}
    assert before == after


@pytest.mark.parametrize("name", ["w4a16", "w4a16-asym", "w8a16", "fp8-channel", "w8a8-int8"])
@pytest.mark.parametrize("kind", ["qwen2", "gpt_neox"])  # whose head has another name in the files
def test_transformers_with_the_real_package_loads_the_same_model(tmp_path, kind, name):
    pytest.importorskip("compressed_tensors")
    model = float_model(kind).bfloat16()
    qlinear.quantize_model(model, name, group_size=64 if "16" in name else None, skip=["0.mlp", "lm_head"])
    model.save_pretrained(tmp_path)
    theirs, info = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert distance(logits(theirs), logits(model)) < (0.025 if "16" in name else 0.09) and not any(info.values())
    for key, layer in quantized_layers(model).items():
        # It keeps scales in the model's type, which rounds our float32 ones.
        bound = 0 if "16" in name else 2**-6
        torch.testing.assert_close(theirs.get_submodule(key).weight, layer.dequantize().bfloat16(), rtol=bound, atol=0)


def test_a_short_last_group_is_saved_as_smaller_groups(tmp_path):
    with pytest.warns(UserWarning, match="groups of 128 are saved as groups of 64.*down_proj"):
        check_reload(quantized(), tmp_path)


@pytest.mark.parametrize(
    ("options", "notice", "method"),
    [
        (
            {"act_order": True},
            "gptq format: compressed-tensors cannot hold .*q_proj exactly, since it has act-order",
            "gptq",
        ),
        ({"zeros": torch.float16}, "packed format, which .* only qlinear loads: .*zero points", None),
        ({"act_order": True, "scheme": "w4a8-int8"}, "packed format, .*act-order.*8-bit activations", None),
    ],
)
def test_another_format_steps_in_and_is_named(tmp_path, options, notice, method):
    model = quantized(group_size=64, skip="1.mlp")
    model.set_submodule(FIRST, make_case(128, 128, "cpu", group_size=32, **options).layer)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        check_reload(model, tmp_path)
    assert re.search(notice, str(caught[-1].message))
    assert settings_in(tmp_path).get("quant_method") == method
    model.hf_quantizer.save_format = "compressed-tensors"
    with pytest.raises(ValueError, match="cannot hold"):
        model.save_pretrained(tmp_path)


def test_gptq_rules_match_the_modules_that_vllm_fuses(tmp_path):
    model = float_model("qwen3_moe", num_hidden_layers=4)
    qlinear.quantize_model(model, "w4a16", group_size=64, skip=["0.self_attn", "1.mlp", "2.mlp", "2.self_attn"])
    qlinear.quantize_model(model, "w8a16", group_size=64, skip=["2.mlp", "2.self_attn"])
    model.hf_quantizer.save_format = "gptq"
    with pytest.warns(UserWarning, match="plain transformers cannot read"):
        check_reload(model, tmp_path)
    settings = settings_in(tmp_path)

    def bits(module):  # the first rule that matches decides
        for text, rule in settings["dynamic"].items():
            if re.match(text[2:], f"model.layers.{module}"):
                return rule["bits"] if text.startswith("+:") else 16
        return settings["bits"]

    assert [bits(f"{block}.self_attn.qkv_proj") for block in range(4)] == [8, 4, 16, 4]
    assert [bits(f"{block}.mlp.experts") for block in range(4)] == [4, 8, 16, 4]


def test_saving_leaves_a_shared_config_alone(tmp_path):
    model = quantized(group_size=64)
    config = model.config
    model.save_pretrained(tmp_path)
    assert not hasattr(config, "quantization_config") and model.config is model.model.config


def test_buffers_that_were_saved_as_they_are_still_load(tmp_path):
    model = quantized()
    model.config.save_pretrained(tmp_path)
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    assert torch.equal(logits(qlinear.from_pretrained(tmp_path)), logits(model))


def test_an_inner_model_saves_portably_too(tmp_path):
    model = quantized(group_size=64)
    model.model.save_pretrained(tmp_path)
    assert_same_layers(qlinear.from_pretrained(tmp_path), model.model)
    assert settings_in(tmp_path)["quant_method"] == "compressed-tensors"


def test_a_state_dict_is_what_gets_saved(tmp_path):
    model, other = quantized(group_size=64), quantized(group_size=64)
    model.save_pretrained(tmp_path, state_dict=other.state_dict())
    assert torch.equal(logits(qlinear.from_pretrained(tmp_path)), logits(other))


def test_any_generation_config_that_loads_can_be_saved(tmp_path):
    Folder.quantized(tmp_path, gptq_config(), as_gptq)
    (tmp_path / "generation_config.json").write_text('{"temperature": 0.6}')
    check_reload(qlinear.from_pretrained(tmp_path), tmp_path)
    assert json.loads((tmp_path / "generation_config.json").read_text())["temperature"] == 0.6


def test_a_checkpoint_can_be_saved_over_itself(tmp_path, monkeypatch):
    monkeypatch.setattr("qlinear.checkpoints.files.MAPPED_BYTES", 0)
    folder = Folder.quantized(tmp_path, gptq_config(), as_gptq)
    (tmp_path / "quantize_config.json").write_text(json.dumps(folder.settings))
    model = qlinear.from_pretrained(tmp_path)
    check_reload(model, tmp_path)
    folder.check(model)


def test_a_new_process_reloads_it_and_plain_transformers_refuses_a_packed_one(tmp_path):
    model = quantized(group_size=64)
    model.save_pretrained(tmp_path / "saved")
    main(["pack", str(tmp_path / "saved"), str(tmp_path / "packed")])
    script = """
import sys, torch, transformers
try:
    transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1] + "/packed")
except ValueError:
    import qlinear
    torch.save(qlinear.from_pretrained(sys.argv[1] + "/saved").state_dict(), sys.argv[1] + "/state.pt")
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True, cwd=Path(qlinear.__file__).parents[1])
    torch.testing.assert_close(torch.load(tmp_path / "state.pt"), model.state_dict(), rtol=0, atol=0)


def test_a_version_1_folder_loads_without_rearranging(device, monkeypatch):
    expected = json.loads((VERSION_1 / "expected.json").read_text())
    monkeypatch.setattr("qlinear.kernels.packed.pack", None)
    model = qlinear.from_pretrained(VERSION_1, device_map=device, dtype=torch.float16 if device == "cuda" else "auto")
    digests = {
        name: hashlib.sha256(layer.dequantize().cpu().contiguous().numpy().tobytes()).hexdigest()[:16]
        for name, layer in quantized_layers(model).items()
    }
    assert digests == expected["weights"]
    # Rounding moves some activations to a neighbouring code, even from one CPU to another.
    assert distance(logits(model)[0, -1], torch.tensor(expected["logits"])) < (0.09 if device == "cuda" else 0.01)


def test_a_newer_version_is_refused(tmp_path):
    folder = Folder(shutil.copytree(VERSION_1, tmp_path / "copy"))
    folder.tensors[f"{FIRST}.header"][0] = 2
    with pytest.raises(ValueError, match=r"q_proj.header .* reads version 1; a newer one may"):
        qlinear.from_pretrained(folder.write())
    folder.settings["qlinear_format_version"] = 2
    with pytest.raises(ValueError, match="qlinear_format_version is 2: a newer qlinear wrote this"):
        qlinear.from_pretrained(folder.write())


def test_a_damaged_packed_folder_never_reaches_a_kernel(tmp_path):
    folder = Folder(shutil.copytree(VERSION_1, tmp_path / "copy"))
    sound = folder.tensors
    checked = [name for name in sound if name.endswith(("groups", "channels", "columns", "input_range"))]
    damage = [(name, sound[name].view(torch.uint8).clone().fill_(255).view(sound[name].dtype)) for name in checked]
    header = f"{FIRST}.header"
    damage += [
        (header, sound[header].index_fill(0, torch.tensor(field), value)) for field in range(13) for value in (-1, 77)
    ]
    damage += [(header, sound[header][:5]), (f"{FIRST}.codes", sound[f"{FIRST}.codes"][:, :1])]
    for name, tensor in damage:
        folder.tensors = sound | {name: tensor}
        with pytest.raises(ValueError, match=f"model.safetensors: {name} "):
            qlinear.from_pretrained(folder.write())


def test_a_packed_header_cannot_understate_the_zero_points(tmp_path):
    quantized(scheme="w4a8-int8", group_size=64, symmetric=False).save_pretrained(tmp_path / "saved")
    main(["pack", str(tmp_path / "saved"), str(tmp_path / "packed")])
    assert_same_layers(qlinear.from_pretrained(tmp_path / "packed"), qlinear.from_pretrained(tmp_path / "saved"))
    folder = Folder(tmp_path / "packed")
    folder.tensors[f"{FIRST}.groups"][0, 0, 0, -1] = 9
    with pytest.raises(ValueError, match=r"q_proj.groups holds zeros beyond -8..8"):
        qlinear.from_pretrained(folder.write())
