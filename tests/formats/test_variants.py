"""Other spellings of the formats, and side files, give the right weights and activations."""

import json

import pytest
import torch

import qlinear
from helpers import check_product, fake_quantize
from qlinear.checkpoints.registry import reader_for
from qlinear.formats.presets import PRESETS
from qlinear.formats.settings import CheckpointError, Settings
from tiny_checkpoints import (
    FIRST,
    Folder,
    as_awq,
    as_gptq,
    as_packed_ct,
    as_unpacked,
    ct_config,
    gptq_config,
    quantized_layers,
)

pytestmark = pytest.mark.filterwarnings("error:qlinear")

AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64}
ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 64, "sym": False}


def as_v2(codes):
    return as_gptq(codes, v2=True)


@pytest.mark.parametrize(("zeros", "scheme"), [(False, "w4a16"), (True, "w4a16-asym")])
def test_awq_without_zero_point_follows_its_stored_zeros(tmp_path, zeros, scheme):
    folder = Folder.quantized(tmp_path, AWQ | {"zero_point": False}, as_awq, zeros=zeros)
    folder.check(model := qlinear.from_pretrained(tmp_path))
    assert model.get_submodule(FIRST).scheme.name == scheme


@pytest.mark.parametrize(
    ("keys", "store"),
    [
        ({"packing_format": "auto_round:gptq"}, as_gptq),
        ({"packing_format": "auto"}, as_gptq),
        ({"packing_format": "auto_round:awq"}, as_awq),
        ({"packing_format": "auto_round:gptq", "backend": "auto_round:tritonv2"}, as_gptq),
        ({"backend": "auto_round:gptq:exllamav2"}, as_gptq),
        ({"backend": "gptq:exllamav2"}, as_gptq),
        ({"backend": "auto_round:exllamav2"}, as_v2),
        ({"backend": "auto_round:awq"}, as_awq),
    ],
)
def test_auto_round_packings(tmp_path, keys, store):
    Folder.quantized(tmp_path, ROUND | keys, store, zeros=True).check(qlinear.from_pretrained(tmp_path))


def test_a_side_file_completes_an_auto_round_config(tmp_path):
    folder = Folder.quantized(tmp_path, ROUND, as_v2, zeros=True)
    (tmp_path / "quantization_config.json").write_text(json.dumps(ROUND | {"packing_format": "auto_round"}))
    folder.check(qlinear.from_pretrained(tmp_path))


@pytest.mark.parametrize("save_format", ["compressed-tensors", "gptq", "packed"])
@pytest.mark.parametrize(
    ("side", "name", "store", "zeros"),
    [
        (gptq_config(sym=False, checkpoint_format="gptq", damp_percent=0.1), "quantize_config.json", as_gptq, True),
        (gptq_config(format="gptq_v2", checkpoint_format="gptq_v2"), "quantize_config.json", as_v2, False),
        ({"bits": 4, "group_size": 64, "desc_act": False}, "quantize_config.json", as_gptq, False),
        ({"w_bit": 4, "q_group_size": 64, "version": "GEMM"}, "quant_config.json", as_awq, True),
        (ROUND | {"packing_format": "auto_round"}, "quantization_config.json", as_v2, True),
    ],
)
def test_a_side_file_that_a_save_left_behind_is_passed_over(tmp_path, save_format, side, name, store, zeros):
    folder = Folder.quantized(tmp_path / "source", side, store, zeros=zeros)
    model = qlinear.from_pretrained(folder.path)
    model.hf_quantizer.save_format = save_format
    model.save_pretrained(tmp_path / "saved")
    (tmp_path / "saved" / name).write_text(json.dumps(side))
    folder.check(qlinear.from_pretrained(tmp_path / "saved"))


def preset(name):
    return {"quant_method": "compressed-tensors", "config_groups": {name: ["Linear"]}, "ignore": ["lm_head"]}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("W4A16", {"group": 128}),
        ("w4a16_asym", {"group": 128, "zeros": True}),
        ("W8A16", {"bits": 8, "group": 128}),
        ("W8A16", {"bits": 8, "group": -1}),
    ],
)
def test_presets_load(tmp_path, name, options):
    Folder.quantized(tmp_path, preset(name), as_packed_ct, **options).check(qlinear.from_pretrained(tmp_path))


def test_presets_mean_what_compressed_tensors_makes_of_them():
    schemes = pytest.importorskip("compressed_tensors.quantization.quant_scheme")

    def groups(settings):
        try:
            return [
                group._replace(or_per_channel=False) for group in reader_for(Settings(settings, ""))._groups.values()
            ]
        except CheckpointError:
            return None

    assert PRESETS.keys() <= schemes.PRESET_SCHEMES.keys()
    for name in schemes.PRESET_SCHEMES:
        spelt_out = json.loads(schemes.preset_name_to_scheme(name, ["Linear"]).model_dump_json())
        expected = groups(preset(name) | {"config_groups": {"group_0": spelt_out}})
        if name.startswith("MXFP8"):  # spelt out, it is refused by the type of its stored scales
            expected = None
        assert groups(preset(name)) == expected, name


def check_activations(model, folder, *seen):
    for name, layer in quantized_layers(model).items():
        x = (torch.randn(7, layer.in_features) + 1).bfloat16()
        check_product(layer(x), fake_quantize(x, *seen), folder.codes[name].weight.double(), 0, name)


@pytest.mark.parametrize(
    ("keys", "scope"),
    [({"act_per_tensor": True}, "tensor"), ({"act_group_size": 0}, "tensor"), ({"act_group_size": 128}, "group")],
)
def test_fp8_activation_keys_are_applied(tmp_path, keys, scope):
    folder = Folder.quantized(tmp_path, {"quant_method": "fp8"} | keys, as_unpacked, fp8=True, group=-1)
    check_activations(qlinear.from_pretrained(tmp_path, dtype=torch.bfloat16), folder, "e4m3", scope)


def test_a_zero_point_for_each_token_replaces_stored_activation_scales(tmp_path):
    def store(codes):
        return as_unpacked(codes) | {"input_scale": torch.tensor([0.25])}

    settings = ct_config({"num_bits": 8}, "int-quantized", num_bits=8, strategy="channel", group_size=None)
    folder = Folder.quantized(tmp_path, settings, store, bits=8, group=-1)
    check_activations(
        qlinear.from_pretrained(tmp_path, "w8a8-int8", dtype=torch.bfloat16), folder, "int8", "token", 0.25
    )
    with pytest.warns(UserWarning, match="symmetric_activations=False does not use the stored activation scales"):
        model = qlinear.from_pretrained(tmp_path, "w8a8-int8", symmetric_activations=False, dtype=torch.bfloat16)
    check_activations(model, folder, "int8", "token", None, 0, False)
