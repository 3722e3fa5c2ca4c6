"""Damaged, contradictory and hostile checkpoints each give one error, which names the place and the cause."""

import json
import os

import pytest
import torch
from transformers import AutoModelForCausalLM

import qlinear
from tiny_checkpoints import (
    FIRST,
    Folder,
    as_awq,
    as_gptq,
    as_packed_ct,
    as_unpacked,
    ct_config,
    float_model,
    gptq_config,
)

FORMATS = {
    "gptq": (gptq_config(desc_act=True), as_gptq, {"act_order": True}),
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": 64}, as_awq, {"zeros": True}),
    "ct": (ct_config(symmetric=False), as_packed_ct, {"zeros": True}),
    "ct-int": (ct_config(format="int-quantized"), as_unpacked, {}),
    "fp8": (
        {"quant_method": "fp8", "activation_scheme": "static"},
        lambda codes: as_unpacked(codes) | {"input_scale": torch.tensor(0.1)},
        {"fp8": True, "group": -1, "rows": -1},
    ),
    "round": ({"quant_method": "auto-round", "bits": 4, "group_size": 64}, as_gptq, {}),
}


def make(path, kind):
    settings, store, options = FORMATS[kind]
    return Folder.quantized(path, settings, store, **options)


def refusal(path, **keywords):
    with pytest.raises(ValueError) as caught:
        qlinear.from_pretrained(path, **keywords)
    return str(caught.value)


@pytest.mark.parametrize("kind", ["gptq", "awq", "ct", "fp8"])
def test_every_tensor_is_needed_in_its_shape_and_type(tmp_path, kind):
    folder = make(tmp_path, kind)
    sound = dict(folder.tensors)
    for name in [name for name in sound if name.startswith(FIRST)] + ["model.norm.weight", "lm_head.weight"]:
        tensor, others = sound[name], {key: value for key, value in sound.items() if key != name}
        for replacement, cause in [
            ({}, "is missing"),
            ({name: torch.zeros(3, 5).to(tensor.dtype)}, "[3, 5]"),
            ({name: torch.zeros(tensor.shape, dtype=torch.int16)}, "I16"),
        ]:
            folder.tensors = others | replacement
            message = refusal(folder.write())
            assert f"model.safetensors: {name} " in message and cause in message, message


@pytest.mark.parametrize(
    ("kind", "name", "value", "cause"),
    [
        ("gptq", "scales", torch.nan, "NaN"),
        ("awq", "scales", torch.inf, "infinity"),
        ("ct", "weight_scale", torch.nan, "NaN"),
        ("fp8", "weight_scale", torch.nan, "NaN"),
        ("fp8", "weight", torch.nan, "NaN"),
        ("fp8", "input_scale", 0, "positive"),
        ("gptq", "g_idx", 2, "2 groups"),
        ("gptq", "g_idx", -1, "2 groups"),
        ("gptq", "g_idx", 0, "128 columns in one group"),
        ("gptq", "qzeros", 0x12345678, "sym: true"),
        ("ct", "weight_shape", 64, "[128, 128]"),
        ("ct-int", "weight", 8, "4 bits"),
    ],
)
def test_bad_values(tmp_path, kind, name, value, cause):
    folder = make(tmp_path, kind)
    folder.tensors[f"{FIRST}.{name}"].fill_(value)
    message = refusal(folder.write())
    assert f"model.safetensors: {FIRST}.{name} " in message and cause in message


@pytest.mark.parametrize(
    "name", [f"{FIRST}.mystery", f"{FIRST}.weight", f"{FIRST}.bias", "model.layers.2.mlp.up_proj.qweight", "stray"]
)
def test_extra_tensors(tmp_path, name):
    folder = make(tmp_path, "gptq")
    folder.tensors[name] = torch.ones(128)
    assert f"model.safetensors: {name} is " in refusal(folder.write())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("experts.0.down_proj", "experts.9.down_proj", "experts.0.down_proj.weight is missing: the config has 4"),
        ("experts.1.up_proj", None, "experts.1.up_proj.weight is missing"),
        (".up_proj", None, "gate_proj.weight is one of 2 projections"),
    ],
)
def test_float_experts_are_all_accounted_for(tmp_path, old, new, message):
    float_model("qwen3_moe").save_pretrained(tmp_path)
    folder = Folder(tmp_path)
    folder.tensors = {
        name.replace(old, new or ""): one for name, one in folder.tensors.items() if new or old not in name
    }
    with pytest.raises(ValueError, match=message):
        qlinear.from_pretrained(folder.write(), "w4a16")


def test_transformers_own_route_refuses_codes_as_floats(tmp_path):
    folder = make(tmp_path, "fp8")
    del folder.config["quantization_config"]
    with pytest.raises(ValueError, match=r"F8_E4M3 .* quantized already"):
        AutoModelForCausalLM.from_pretrained(folder.write(), quantization_config=qlinear.QuantizationConfig())


def weights(**changes):
    return lambda settings: settings["config_groups"]["group_0"]["weights"].update(changes)


def group(**changes):
    return lambda settings: settings["config_groups"]["group_0"].update(changes)


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        # The config contradicts its tensors.
        ("gptq", {"bits": 8}, r"qweight is I32 .* 8 bits in groups of 64"),
        ("gptq", {"group_size": 32}, r"scales is F16 .* groups of 32"),
        ("gptq", {"checkpoint_format": "gptq_v2"}, "qzeros .* v1 and v2"),
        ("gptq", {"quant_method": "awq"}, "qweight is I32"),
        ("gptq", {"quant_method": "fp8"}, "says FP8, but no tensor"),
        ("awq", {"quant_method": "gptq"}, "qweight is I32"),
        ("ct", weights(num_bits=8), "weight_packed is I32"),
        ("ct", weights(symmetric=True), "weight_zero_point .* symmetric: true"),
        ("ct", weights(actorder="group"), "weight_g_idx is missing"),
        ("ct", group(targets=["re:.*mlp"]), "no entry of config_groups targets"),
        ("ct", group(input_activations={"num_bits": 8}), "input_scale is missing"),
        ("ct", {"ignore": ["re:.*q_proj"]}, "q_proj.* under ignore"),
        ("fp8", {"activation_scheme": "dynamic"}, "input_scale is a static scale"),
        ("fp8", {"weight_block_size": [32, 128]}, "weight_scale is F16 .* blocks of 32 x 128"),
        # No kernel computes it.
        ("gptq", {"bits": 3}, r"config.json: quantization_config.bits is 3"),
        ("gptq", {"checkpoint_format": "marlin"}, "marlin"),
        ("gptq", {"is_marlin_format": True}, "Marlin"),
        ("gptq", {"pack_dtype": "int16"}, "pack_dtype"),
        ("gptq", {"quant_method": "quark"}, "quark.*qlinear reads"),
        ("gptq", {"load_in_4bit": True}, "bitsandbytes"),
        ("awq", {"version": "GEMV"}, "GEMV"),
        ("awq", {"backend": "llm-awq"}, "llm-awq"),
        ("round", {"act_bits": 8}, "act_bits"),
        ("round", {"data_type": "mx_fp"}, "mx_fp"),
        ("round", {"rotation_config": {"type": "hadamard"}}, "rotation"),
        ("round", {"packing_format": "auto_round:fp8"}, "auto_round:fp8"),
        ("ct", weights(type="float"), "FP4 has no zero points"),
        ("ct", weights(type="float", symmetric=True, group_size=64), "NVFP4 and MXFP4 have fixed groups"),
        ("ct", weights(strategy="tensor_group"), "tensor_group"),
        ("ct", group(output_activations={"num_bits": 8}), "output_activations"),
        ("ct", group(input_activations={"num_bits": 4, "dynamic": True}), "input_activations.num_bits is 4"),
        ("ct", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse"),
        ("ct", {"transform_config": {"config_groups": {"a": {"apply": [{"location": "output"}]}}}}, "rotation"),
        ("fp8", {"fmt": "e5m2"}, "e5m2"),
        ("fp8", {"expert_dtype": "fp4"}, "fp4"),
        ("fp8", {"weight_scale_semantics": "inverse"}, "divide"),
        # It is malformed or absurd.
        ("gptq", {"bits": "four"}, 'bits is "four": expected a whole number'),
        ("gptq", {"bits": None}, "bits is missing"),
        ("gptq", {"group_size": 0}, "group_size is 0"),
        ("gptq", {"group_size": 10**30}, "limit"),
        ("gptq", {"dynamic": ["a"]}, "expected an object"),
        ("gptq", {"dynamic": {"(": {}}}, "not a valid regular expression"),
        ("gptq", {"dynamic": {"a" * 1001: {}}}, "limit of 1000 characters"),
        ("gptq", {"dynamic": {"(a{999}){999}": {}}}, "limit of 1000 times"),
        ("gptq", {"dynamic": {"(?:" * 20 + "ab" + ")+" * 20: {}}}, "limit of 1000 times"),
        ("gptq", {"dynamic": {f"x{index}" + "(a|b.)" * 160: {} for index in range(4000)}}, "limit of 2 s"),
        ("gptq", {"dynamic": {f"{index}.*": {} for index in range(5000)}}, "limit is 4096"),
        ("ct", {"ignore": [r"re:((.|.)|(.|.))+\1\1\1\d"]}, "limit of 2 s"),
        ("fp8", {"weight_block_size": [128]}, r"\[rows, columns\]"),
        ("fp8", {"weight_block_size": [2**40, 128]}, "limit"),
    ],
)
def test_bad_quantization_configs(tmp_path, kind, change, message):
    folder = make(tmp_path, kind)
    folder.settings.update(change) if isinstance(change, dict) else change(folder.settings)
    with pytest.raises(ValueError, match=message):
        qlinear.from_pretrained(folder.write())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_hidden_layers": 10**9}, "num_hidden_layers .* limit is 4096"),
        ({"num_hidden_layers": 4000}, "has only 63 tensors"),
        ({"num_hidden_layers": 3}, "layers.2.* is missing"),
        ({"num_hidden_layers": 1}, "layers.1.* is extra"),
        ({"num_labels": 10**9}, "limit"),
        ({"vocab_size": 10**15}, "limit"),
        ({"vocab_size": 10**9}, r"calls for \[1000000000, 128\]"),
        ({"hidden_size": "wide"}, "config.json: .*hidden_size"),
        ({"intermediate_size": -5}, "config.json: "),
        ({"quantization_config": None}, "weight is missing"),
        ({"quantization_config": "gptq"}, "expected an object"),
        ({"model_type": "novel"}, "does not know it"),
        ({"attn_implementation": "someone/kernel"}, "would run code"),
        ({"extra": json.loads("[" * 40 + "]" * 40)}, "nesting"),
    ],
)
def test_bad_model_configs(tmp_path, change, message):
    folder = make(tmp_path, "gptq")
    folder.config |= change
    with pytest.raises(ValueError, match=message):
        qlinear.from_pretrained(folder.write())


@pytest.mark.parametrize(
    ("text", "cause"),
    [("{", "not valid JSON"), ("[]", "object"), ("[" * 10**6, "nesting"), (" " * (17 << 20), "16 MiB")],
    ids=["cut", "list", "deep", "large"],
)
def test_bad_json(tmp_path, text, cause):
    (tmp_path / "config.json").write_text(text)
    assert "config.json: " in refusal(tmp_path) and cause in refusal(tmp_path)


def test_damaged_files(tmp_path):
    path = make(tmp_path, "gptq").path / "model.safetensors"
    data = path.read_bytes()
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    last = max(header.keys() - {"__metadata__"}, key=lambda name: header[name]["data_offsets"])
    for damaged, cause in [
        (data[:-1], f"truncated: {last} "),
        (data[:100], "truncated within its header"),
        (b"", "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (data[:8] + b"?" + data[9:], "header"),
    ]:
        path.write_bytes(damaged)
        assert f"{path}: " in refusal(tmp_path) and cause in refusal(tmp_path)


def test_an_index_must_agree_with_files_inside_its_folder(tmp_path):
    folder = make(tmp_path / "model", "gptq")
    index, name = folder.shard(), "model.norm.weight"
    (tmp_path / "outside.safetensors").write_bytes((folder.path / index["weight_map"][name]).read_bytes())
    for entries, cause in [
        ({name: "../outside.safetensors"}, "outside the checkpoint's folder"),
        ({name: str(tmp_path / "outside.safetensors")}, "outside the checkpoint's folder"),
        ({name: "weights.bin"}, "not a safetensors file"),
        ({name: 7}, "not a safetensors file"),
        ({name: "gone.safetensors"}, "gone.safetensors, and that file is missing"),
        ({"ghost": "part-0.safetensors"}, "part-0.safetensors: ghost is missing"),
    ]:
        (folder.path / "model.safetensors.index.json").write_text(
            json.dumps({"weight_map": index["weight_map"] | entries})
        )
        assert cause in refusal(folder.path)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_pickles_are_opened_only_on_request(tmp_path):
    model = float_model()
    model.config.save_pretrained(tmp_path)
    torch.save({"weight": Trap(str(tmp_path / "sprung"))}, tmp_path / "pytorch_model.bin")
    assert "use_safetensors=False" in refusal(tmp_path, scheme="w4a16") and not (tmp_path / "sprung").exists()

    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    loaded = qlinear.from_pretrained(tmp_path, "w4a16", use_safetensors=False)
    assert isinstance(loaded.get_submodule(FIRST), qlinear.QuantLinear)


def test_a_pickle_with_a_missing_or_extra_tensor(tmp_path):
    model = float_model()
    model.config.save_pretrained(tmp_path)
    state = model.state_dict()
    quantized = state | {f"{FIRST}.weight": state[f"{FIRST}.weight"].char(), f"{FIRST}.SCB": torch.ones(128)}
    del state["model.norm.weight"]
    for tensors, cause in ((state, "model.norm.weight is missing"), (quantized, "SCB is extra")):
        torch.save(tensors, tmp_path / "pytorch_model.bin")
        assert cause in refusal(tmp_path, scheme="w4a16", use_safetensors=False)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16], ids=["first", "last"])  # in the file
def test_experts_that_are_stored_both_singly_and_stacked(tmp_path, dtype):
    float_model("qwen3_moe").save_pretrained(tmp_path)
    folder = Folder(tmp_path)
    folder.tensors["model.layers.0.mlp.experts.down_proj"] = torch.zeros(4, 128, 64, dtype=dtype)
    assert "fills that part of the model already" in refusal(folder.write(), scheme="w8a16")


def test_a_transposed_expert(tmp_path):
    float_model("mixtral").save_pretrained(tmp_path)
    folder, name = Folder(tmp_path), "model.layers.0.block_sparse_moe.experts.0.w2.weight"
    folder.tensors[name] = folder.tensors[name].T
    assert f"{name} is F32 [192, 128]" in refusal(folder.write(), scheme="w8a16")


def test_a_state_dict_is_refused_rather_than_ignored(tmp_path):
    with pytest.raises(TypeError, match="state_dict is not taken"):
        qlinear.from_pretrained(make(tmp_path, "gptq").path, state_dict={})


def test_a_checkpoints_own_code_does_not_run(tmp_path):
    folder = make(tmp_path, "gptq")
    (tmp_path / "own.py").write_text(f"import os; os.mkdir({str(tmp_path / 'sprung')!r})")
    folder.config["auto_map"] = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    folder.check(qlinear.from_pretrained(folder.write()))
    folder.config["model_type"] = "novel"
    assert "trust_remote_code=True" in refusal(folder.write()) and not (tmp_path / "sprung").exists()


def test_a_path_that_is_no_checkpoint(tmp_path):
    assert "no config.json" in refusal(tmp_path)
    with pytest.raises(FileNotFoundError, match="neither a folder nor"):
        qlinear.from_pretrained(tmp_path / "absent")
