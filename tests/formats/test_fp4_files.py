"""FP4 and ModelOpt checkpoints: read exactly, written back bit for bit, or refused by name."""

import json
import warnings

import pytest
import torch
import transformers
from fp4_checkpoints import Fp4Folder

import qlinear
from architectures import tiny_model
from qlinear import QuantExperts
from qlinear.cli import main
from qlinear.hf.names import SaveNames
from tiny_checkpoints import (
    FIRST,
    Folder,
    assert_same_layers,
    bits_in,
    distance,
    failure,
    float_model,
    logits,
    quantized_layers,
)

pytestmark = pytest.mark.filterwarnings("ignore:qlinear")
FP4 = ["NVFP4", "W4A16_NVFP4", "MXFP4", "W4A16_MXFP4"]
FP8 = ["FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO"]


def mixed(name):
    return {"q_proj": "FP8", "k_proj": FP8[1], "v_proj": FP8[2], "o_proj": "W4A16_MXFP4"}.get(name[-6:], "NVFP4")


def settings_in(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def load_and_check(folder, rounds_inputs=False):
    model = qlinear.from_pretrained(folder.path)
    layers, stored = quantized_layers(model), SaveNames(model).stored
    if hasattr(folder, "weights"):
        assert {*map(stored, layers)} == folder.weights.keys()
        assert all(torch.equal(layer.dequantize(), folder.weights[stored(name)]) for name, layer in layers.items())
    assert layers and all(all(one.projections()) for one in model.modules() if isinstance(one, QuantExperts))
    assert distance(logits(model), logits(folder.twin)) < (0.09 if rounds_inputs else 1e-5)
    return model


def round_trips(model, source, tmp_path):
    """The folders that saving gives, and packing and then converting back."""
    model.save_pretrained(tmp_path / "saved")
    main(["pack", str(source), str(tmp_path / "packed")])
    main(
        [
            "pack",
            str(tmp_path / "packed"),
            str(tmp_path / "back"),
            "--to",
            settings_in(tmp_path / "saved")["quant_method"],
        ]
    )
    qlinear.from_pretrained(tmp_path / "packed").save_pretrained(tmp_path / "resaved")
    for name in ("packed", "saved", "back", "resaved"):
        assert_same_layers(again := qlinear.from_pretrained(tmp_path / name), model)
        assert torch.equal(logits(again), logits(model)), name
    return [tmp_path / name for name in ("saved", "back", "resaved")]


@pytest.mark.parametrize("kind", ["qwen2", "qwen3_moe"])
@pytest.mark.parametrize("algorithm", FP4)
def test_compressed_tensors(tmp_path, algorithm, kind):
    folder = Fp4Folder.single(tmp_path / "source", algorithm, kind, compressed_tensors=True)
    for written in round_trips(load_and_check(folder), folder.path, tmp_path):
        assert bits_in(written) == bits_in(folder.path)
        ours, theirs = (settings_in(one)["config_groups"]["group_0"] for one in (written, folder.path))
        for part in ("weights", "input_activations"):
            assert ours[part] is theirs[part] is None or ours[part].items() >= theirs[part].items()


@pytest.mark.parametrize(
    ("algorithm", "kind"),
    [*((one, "llama") for one in (*FP4, *FP8, mixed)), ("NVFP4", "mixtral"), (mixed, "qwen3_moe")],
)
def test_modelopt(tmp_path, algorithm, kind):
    folder = Fp4Folder.single(tmp_path / "source", algorithm, kind)
    model = load_and_check(folder, rounds_inputs=algorithm in (*FP8[:2], mixed))
    for written in round_trips(model, folder.path, tmp_path):
        if algorithm in (*FP4[:2], mixed):
            assert settings_in(written)["quant_algo"] == folder.settings["quant_algo"]
        assert algorithm in FP4[2:] or bits_in(written) == bits_in(folder.path)


@pytest.mark.parametrize("architecture", ["gpt_oss", "llama4"])
@pytest.mark.parametrize("algorithm", ["NVFP4", "W4A16_MXFP4", *FP8[:2]])
def test_modelopts_transposed_stacks(tmp_path, algorithm, architecture):
    """Llama 4's down projection is square here."""
    model = float_model("gpt_oss") if architecture == "gpt_oss" else tiny_model("Llama4ForCausalLM").float()
    folder = Fp4Folder.stacked(tmp_path / "source", model, algorithm)
    round_trips(load_and_check(folder, rounds_inputs=algorithm in FP8), folder.path, tmp_path)


@pytest.mark.parametrize("sizes", [{"intermediate_size": 96}, {"hidden_size": 160, "intermediate_size": 160}], ids=str)
def test_gpt_oss_stays_in_its_own_format(tmp_path, sizes):
    folder = Fp4Folder.stacked(tmp_path / "source", float_model("gpt_oss", **sizes), "gpt-oss")
    model = load_and_check(folder)
    for written in round_trips(model, folder.path, tmp_path):
        assert bits_in(written) == bits_in(folder.path)
    plain = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "saved", dtype=torch.bfloat16, quantization_config=transformers.Mxfp4Config(dequantize=True)
    )
    for name, stack in plain.named_parameters():
        assert torch.equal(stack, folder.twin.get_parameter(name).to(stack.dtype)), name


def test_only_gpt_oss_is_written_in_its_format(tmp_path):
    folder = Fp4Folder.single(tmp_path / "source", "W4A16_MXFP4", "qwen3_moe", compressed_tensors=True)
    assert "holds only gpt-oss" in failure("pack", folder.path, tmp_path / "out", "--to", "mxfp4")
    assert not (tmp_path / "out").exists()


def test_a_global_scale_is_never_inverted_with_rounding(tmp_path):
    folder = Fp4Folder.single(tmp_path / "source", "NVFP4")
    assert "reciprocal would round" in failure("pack", folder.path, tmp_path / "out", "--to", "compressed-tensors")


@pytest.mark.parametrize("algorithm", ["NVFP4", mixed])
def test_plain_transformers_raises_on_what_we_write_for_modelopt(tmp_path, algorithm):
    qlinear.from_pretrained(Fp4Folder.single(tmp_path / "source", algorithm).path).save_pretrained(tmp_path / "saved")
    with pytest.raises(RuntimeError):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")


@pytest.mark.parametrize("place", ["side file", "both", "nested"])
def test_either_of_modelopts_config_files(tmp_path, place):
    folder = Fp4Folder.single(tmp_path / "source", "NVFP4")
    inner = {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ["lm_*"], "kv_cache_quant_algo": "FP8"}
    side = {"producer": {"name": "modelopt"}, "quantization": inner}
    if place == "nested":
        folder.config["quantization_config"] = side
    else:
        (folder.path / "hf_quant_config.json").write_text(json.dumps(side))
    if place == "both":
        folder.settings["kv_cache_scheme"] = {"dynamic": False, "num_bits": 8, "type": "float"}
    if place == "side file":
        del folder.config["quantization_config"]
    folder.tensors |= {
        f"model.layers.0.self_attn.{name}": torch.ones(()) for name in ("k_proj.k_scale", "v_proj.v_bias")
    }
    folder.write()
    for written in round_trips(load_and_check(folder), folder.path, tmp_path):
        assert bits_in(written) == bits_in(folder.path) and not (written / "hf_quant_config.json").exists()
        assert settings_in(written)["kv_cache_scheme"]["num_bits"] == 8


@pytest.mark.parametrize("compressed_tensors", [False, True])
@pytest.mark.parametrize("algorithm", FP4)
def test_fp4_activations_are_announced_once(tmp_path, algorithm, compressed_tensors):
    folder = Fp4Folder.single(tmp_path / "source", algorithm, compressed_tensors=compressed_tensors)
    main(["pack", str(folder.path), str(tmp_path / "packed")])
    for path in (folder.path, tmp_path / "packed"):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            logits(qlinear.from_pretrained(path))
        assert sum("asks for FP4 activations" in str(one.message) for one in caught) == ("A16" not in algorithm)


def test_unused_activation_scales_may_hold_anything(tmp_path):
    folder = Fp4Folder.single(tmp_path / "source", "NVFP4", "qwen3_moe", compressed_tensors=True)
    for name, value in (("0.gate_proj", 0.0), ("1.up_proj", torch.nan), ("2.down_proj", torch.inf)):
        folder.tensors[f"model.layers.0.mlp.experts.{name}.input_global_scale"].fill_(value)
    folder.write()
    for written in round_trips(load_and_check(folder), folder.path, tmp_path):
        assert bits_in(written) == bits_in(folder.path)


def spoiled(suffix, value):
    return lambda folder: (
        folder.tensors[f"{FIRST}.{suffix}"]
        .view(-1)[:1]
        .view(torch.uint8 if type(value) is int else torch.float32)
        .fill_(value)
    )


def without(suffix):
    return lambda folder: folder.tensors.pop(f"{FIRST}.{suffix}")


def ct_weights(**changes):
    return lambda folder: folder.settings["config_groups"]["group_0"]["weights"].update(changes)


def says(**changes):
    return lambda folder: folder.settings.update(changes)


@pytest.mark.parametrize(
    ("algorithm", "compressed_tensors", "change", "cause"),
    [
        ("MXFP4", True, spoiled("weight_scale", 255), "q_proj.weight_scale is invalid: NaN"),
        ("NVFP4", True, spoiled("weight_scale", 0x7F), "q_proj.weight_scale is invalid: NaN"),
        ("NVFP4", True, spoiled("weight_global_scale", 0.0), "q_proj.weight_global_scale is invalid"),
        ("NVFP4", False, spoiled("weight_scale_2", torch.nan), "q_proj.weight_scale_2 is invalid"),
        ("NVFP4", False, spoiled("weight_scale_2", -1.0), "q_proj.weight_scale_2 is invalid"),
        ("NVFP4", True, without("weight_global_scale"), "q_proj.weight_global_scale is missing"),
        ("NVFP4", False, without("weight_scale_2"), "q_proj.weight_scale_2 is missing"),
        ("FP8", False, without("input_scale"), "q_proj.input_scale is missing"),
        ("NVFP4", True, ct_weights(group_size=64), "group_size is 64"),
        ("MXFP4", True, ct_weights(strategy="tensor_group"), "strategy"),
        ("MXFP4", True, ct_weights(symmetric=False), "FP4 has no zero points"),
        ("MXFP4", True, ct_weights(num_bits=6), "num_bits is 6"),
        ("NVFP4", True, ct_weights(actorder="group"), "reorders FP4"),
        ("NVFP4", False, says(quant_algo="NVFP4_AWQ"), "NVFP4_AWQ.*pre_quant_scale"),
        ("NVFP4", False, says(quant_algo="NVFP4_SVD"), "NVFP4_SVD.*low-rank"),
        ("NVFP4", False, says(quant_algo="MXFP8"), "MXFP8.*qlinear reads"),
        ("NVFP4", False, says(quant_algo="FP8"), "weight is U8.* with FP8 needs"),
        ("NVFP4", False, says(quant_algo=None), "no quant_algo"),
        ("NVFP4", False, says(quant_algo="MIXED_PRECISION"), "quantized_layers is missing"),
        ("NVFP4", False, says(group_size=32), "group_size is 32"),
        (
            mixed,
            False,
            lambda folder: folder.settings["quantized_layers"][FIRST].update(quant_algo="W4A8_AWQ"),
            "q_proj.*W4A8_AWQ",
        ),
        (
            "NVFP4",
            False,
            lambda folder: folder.tensors.update({f"{FIRST}.pre_quant_scale": torch.ones(128)}),
            "pre_quant_scale is extra",
        ),
    ],
)
def test_refusals(tmp_path, algorithm, compressed_tensors, change, cause):
    change(folder := Fp4Folder.single(tmp_path, algorithm, compressed_tensors=compressed_tensors))
    with pytest.raises(ValueError, match=cause):
        qlinear.from_pretrained(folder.write())


@pytest.mark.parametrize(
    ("suffix", "change", "cause"),
    [
        ("scales", lambda one: one.index_fill(0, torch.tensor(2), 255), "down_proj_scales holds .*experts.2.*NaN"),
        ("scales", lambda one: one[:, :, 1:], "down_proj_scales holds .* needs U8"),
        ("blocks", lambda one: one[1:], "down_proj_blocks is U8 .* does not go with a stack"),
        ("scales", None, "scales is missing"),
    ],
)
def test_damaged_stacks_are_refused(tmp_path, suffix, change, cause):
    folder, name = (
        Fp4Folder.stacked(tmp_path, float_model("gpt_oss"), "gpt-oss"),
        f"model.layers.1.mlp.experts.down_proj_{suffix}",
    )
    stack = folder.tensors.pop(name)
    folder.tensors |= {name: change(stack)} if change else {}
    with pytest.raises(ValueError, match=cause):
        qlinear.from_pretrained(folder.write())


@pytest.mark.parametrize(
    ("algorithm", "suffix", "place", "value"),
    [
        ("NVFP4", "groups", 0, 0x7F),
        ("NVFP4", "groups", -1, 0x7F),
        ("NVFP4", "channels", 3, 0x7F),
        ("MXFP4", "groups", -1, 255),
    ],
)
def test_damaged_packed_scales_are_refused(tmp_path, algorithm, suffix, place, value):
    """The last byte of these is padding."""
    main(["pack", str(Fp4Folder.single(tmp_path / "source", algorithm).path), str(tmp_path / "packed")])
    folder = Folder(tmp_path / "packed")
    folder.tensors[f"model.layers.0.mlp.down_proj.{suffix}"].view(-1)[place] = value
    with pytest.raises(ValueError, match=f"down_proj.{suffix} is"):
        qlinear.from_pretrained(folder.write())
