"""Option mixes that the real tools' fixtures lack, and the variation that ordinary checkpoints show."""

import functools
import json

import pytest
import torch

import qlinear
from helpers import check_product, fake_quantize, runs_weight_only
from tiny_checkpoints import (
    FIRST,
    Folder,
    as_awq,
    as_gptq,
    as_packed_ct,
    as_unpacked,
    ct_config,
    ct_group,
    float_model,
    gptq_config,
    quantized_layers,
)

pytestmark = pytest.mark.filterwarnings("error:qlinear", "ignore:qlinear.*FP8 activations need")

AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "gemm", "zero_point": True}
ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 64, "sym": False}
INT8, FP8 = {"num_bits": 8, "type": "int"}, {"num_bits": 8, "type": "float"}
TOKEN, GROUP = {"strategy": "token", "dynamic": True}, {"strategy": "group", "group_size": 128, "dynamic": True}
CHANNEL, BLOCK = {"strategy": "channel", "group_size": None}, {"strategy": "block", "block_structure": [128, 128]}
as_v2 = functools.partial(as_gptq, v2=True)
as_inverse = functools.partial(as_unpacked, scale="weight_scale_inv")


def without_g_idx(store):
    return lambda codes: {suffix: tensor for suffix, tensor in store(codes).items() if suffix != "g_idx"}


@pytest.mark.parametrize(
    ("settings", "store", "options", "scheme"),
    [
        (gptq_config(group_size=128), as_gptq, {"group": 128}, "w4a16, groups of 128"),  # a short last group
        (gptq_config(group_size=128), without_g_idx(as_gptq), {"group": 128}, "w4a16, groups of 128"),
        (gptq_config(group_size=96), as_gptq, {"group": 96}, "w4a16, groups of 32"),
        (gptq_config(group_size=1024), as_gptq, {"group": 1024}, "w4a16, groups of 1024"),
        (gptq_config(sym=False), as_gptq, {"zeros": True}, "w4a16-asym, groups of 64"),
        (
            gptq_config(bits=8, sym=False, desc_act=True),
            as_gptq,
            {"bits": 8, "zeros": True, "act_order": True},
            "w8a16, groups of 64",
        ),
        (gptq_config(bits=8, sym=False, format="gptq_v2"), as_v2, {"bits": 8, "zeros": True}, "w8a16, groups of 64"),
        (
            gptq_config(group_size=128, desc_act=True),
            as_gptq,
            {"group": 128, "act_order": True},
            "w4a16, groups of 128",
        ),
        (AWQ | {"group_size": -1}, as_awq, {"group": -1, "zeros": True}, "w4a16-asym, per channel"),
        (ROUND | {"packing_format": "auto_round:auto_awq"}, as_awq, {"zeros": True}, "w4a16-asym, groups of 64"),
        (ROUND | {"packing_format": "auto_round"}, without_g_idx(as_v2), {"zeros": True}, "w4a16-asym, groups of 64"),
        (ROUND | {"backend": "auto_round:gptqmodel"}, as_v2, {"zeros": True}, "w4a16-asym, groups of 64"),
        (ct_config(symmetric=False), as_packed_ct, {"zeros": True}, "w4a16-asym, groups of 64"),
        (
            ct_config(num_bits=8, symmetric=False, actorder="group"),
            as_packed_ct,
            {"bits": 8, "zeros": True, "act_order": True},
            "w8a16, groups of 64",
        ),
        (ct_config(format="int-quantized", symmetric=False), as_unpacked, {"zeros": True}, "w4a16-asym, groups of 64"),
        (ct_config(strategy="tensor", group_size=None), as_packed_ct, {"group": -1, "rows": -1}, "w4a16, per channel"),
        (
            ct_config(format="naive-quantized", **INT8, **BLOCK),
            as_unpacked,
            {"bits": 8, "group": 128, "rows": 128},
            "w8a16, groups of 128",
        ),
    ],
)
def test_weight_only_mixes(tmp_path, device, settings, store, options, scheme):
    folder = Folder.quantized(tmp_path, settings, store, **options)
    model = qlinear.from_pretrained(tmp_path, device_map=device, dtype=torch.float16 if device == "cuda" else "auto")
    folder.check(model, 4e-3 if device == "cuda" else 1e-5)
    assert {str(layer.scheme) for layer in quantized_layers(model).values()} == {scheme}


def static(store, **extra):
    return lambda codes: store(codes) | {name: torch.tensor([value]) for name, value in extra.items()}


NATIVE, BLOCKS = {"quant_method": "fp8"}, {"fp8": True, "group": 128, "rows": 128}
ROWS, WHOLE = {"fp8": True, "group": -1}, {"fp8": True, "group": -1, "rows": -1}
fp8_config = functools.partial(ct_config, format="float-quantized", **FP8)
int8_config = functools.partial(ct_config, format="int-quantized", **INT8, **CHANNEL)


@pytest.mark.parametrize(
    ("settings", "store", "options", "seen"),
    [
        (NATIVE, as_unpacked, WHOLE, ("e4m3", "token")),
        (NATIVE, as_unpacked, ROWS, ("e4m3", "token")),
        (
            NATIVE | {"activation_scheme": "static"},
            static(as_inverse, activation_scale=0.25),
            WHOLE,
            ("e4m3", "token", 0.25),
        ),
        (NATIVE | {"weight_block_size": [64, 128]}, as_inverse, BLOCKS | {"rows": 64}, ("e4m3", "group")),
        (NATIVE | {"weight_block_size": [128, 256]}, as_inverse, BLOCKS | {"group": 256}, ("e4m3", "group")),
        (fp8_config(FP8 | TOKEN, **BLOCK), as_unpacked, BLOCKS, ("e4m3", "token")),
        (fp8_config(FP8 | GROUP, **CHANNEL), as_unpacked, ROWS, ("e4m3", "group")),
        (fp8_config(FP8 | {"dynamic": True}, **CHANNEL), as_unpacked, ROWS, ("e4m3", "tensor")),
        (fp8_config(FP8, **BLOCK), static(as_unpacked, input_scale=0.25), BLOCKS, ("e4m3", "token", 0.25)),
        (
            int8_config(INT8 | TOKEN | {"symmetric": False}),
            as_unpacked,
            {"bits": 8, "group": -1},
            ("int8", "token", None, 0, False),
        ),
        (
            int8_config(INT8 | {"symmetric": False}),
            static(as_unpacked, input_scale=0.25, input_zero_point=-7.0),
            {"bits": 8, "group": -1},
            ("int8", "token", 0.25, -7),
        ),
        (ct_config(INT8 | TOKEN, symmetric=False), as_packed_ct, {"zeros": True}, ("int8", "token")),
    ],
)
def test_activations_are_quantized_as_the_config_says(tmp_path, device, settings, store, options, seen):
    folder = Folder.quantized(tmp_path, settings, store, **options)
    model = qlinear.from_pretrained(tmp_path, device_map=device, dtype=torch.bfloat16)
    for name, layer in quantized_layers(model).items():
        weight = folder.codes[name].weight.to(device)
        assert torch.equal(layer.dequantize(), weight)
        for m in (1, 7, 200):
            x = torch.randn(m, layer.in_features, device=device).bfloat16()
            plain = seen[0] == "e4m3" and runs_weight_only("fp8-block", device)
            check_product(layer(x), x.double() if plain else fake_quantize(x, *seen), weight.double(), 0, name)


@pytest.mark.parametrize(("weights", "options"), [(CHANNEL, ROWS), (BLOCK, BLOCKS)])
def test_fp8_without_activations_stays_weight_only(tmp_path, device, weights, options):
    folder = Folder.quantized(tmp_path, fp8_config(**weights), as_unpacked, **options)
    model = qlinear.from_pretrained(tmp_path, device_map=device, dtype=torch.float16 if device == "cuda" else "auto")
    folder.check(model, 4e-3 if device == "cuda" else 1e-5)


@pytest.mark.parametrize(
    ("settings", "options", "notice"),
    [
        (int8_config(INT8 | TOKEN, symmetric=False), {"bits": 8, "group": -1, "zeros": True}, "zero points"),
        (int8_config(FP8 | TOKEN), {"bits": 8, "group": -1}, "e4m3 activations with int8 weights"),
        (ct_config(INT8 | GROUP, format="int-quantized"), {}, "activation scale per group"),
    ],
)
def test_activations_without_a_kernel_stay_16_bit_and_say_so_once(tmp_path, settings, options, notice):
    folder = Folder.quantized(tmp_path, settings, as_unpacked, **options)
    with pytest.warns(UserWarning, match=f"{notice}.*16-bit activations.*and 11 more") as caught:
        folder.check(qlinear.from_pretrained(tmp_path))
    assert len(caught) == 1


def test_w8a16_runs_any_8_bit_weights_on_16_bit_activations(tmp_path):
    Folder.quantized(tmp_path, NATIVE, as_unpacked, **ROWS).check(qlinear.from_pretrained(tmp_path, "w8a16"))


def test_groups_under_32_run_through_the_act_order_path(tmp_path):
    folder = Folder.quantized(tmp_path, ct_config(group_size=16), as_packed_ct, group=16)
    with pytest.warns(UserWarning, match="padded"):
        folder.check(qlinear.from_pretrained(tmp_path))


def test_ue8m0_scales_may_be_bytes(tmp_path):
    settings = NATIVE | {"weight_block_size": [128, 128], "scale_fmt": "ue8m0"}
    folder = Folder.quantized(tmp_path, settings, as_inverse, **BLOCKS)
    folder.tensors[f"{FIRST}.weight_scale_inv"] = torch.tensor([[120]], dtype=torch.uint8)
    layer = qlinear.from_pretrained(folder.write()).get_submodule(FIRST)
    assert torch.equal(layer.dequantize(), folder.codes[FIRST].values.float() / 128)


@pytest.mark.parametrize(
    ("settings", "zero_word"),
    [(gptq_config(), 0x77777777), (gptq_config(checkpoint_format="gptq_v2"), 0x88888888), (AWQ, 0x88888888)],
)
def test_zero_point_conventions(tmp_path, settings, zero_word):
    folder = Folder.quantized(
        tmp_path, settings, as_awq if settings is AWQ else functools.partial(as_gptq, v2=zero_word & 8)
    )
    for suffix, value in {
        "qweight": 0x99999999 - 2**32,
        "qzeros": (zero_word + 2**31) % 2**32 - 2**31,
        "scales": 0.5,
    }.items():
        folder.tensors[f"{FIRST}.{suffix}"].fill_(value)
    assert qlinear.from_pretrained(folder.write()).get_submodule(FIRST)(torch.ones(128)).tolist() == [64] * 128


def test_each_group_of_a_config_gives_its_own_scheme(tmp_path):
    settings = ct_config()
    settings["config_groups"] |= {
        "pattern": ct_group(INT8 | TOKEN, ["re:.*mlp"], group_size=32),
        "name": ct_group(targets=["model.layers.1.mlp.up_proj"], num_bits=8, group_size=32),
    }
    options = {"group": lambda name: 32 if "mlp" in name else 64, "bits": lambda name: 8 if "1.mlp.up" in name else 4}
    Folder.quantized(tmp_path, settings, as_packed_ct, **options)
    block = qlinear.from_pretrained(tmp_path).model.layers[1]
    schemes = [str(layer.scheme) for layer in (block.self_attn.o_proj, block.mlp.gate_proj, block.mlp.up_proj)]
    assert schemes == ["w4a16, groups of 64", "w4a8-int8, groups of 32", "w8a16, groups of 32"]


@pytest.mark.parametrize("reverse", [False, True])
def test_gptq_overrides_survive_being_sorted(tmp_path, reverse):
    rules = [(r"-:.*v_proj", {}), (r"+:.*up_proj", {"bits": 8}), (r".*mlp", {"group_size": 32})]
    options = {
        "bits": lambda name: 8 if "up_" in name else 4,
        "group": lambda name: 32 if "gate" in name or "down" in name else 64,
    }
    settings = gptq_config(dynamic=dict(reversed(rules) if reverse else rules))
    folder = Folder.quantized(
        tmp_path, settings, as_gptq, chosen=lambda name: "_proj" in name and "v_" not in name, **options
    )
    folder.check(qlinear.from_pretrained(tmp_path))


def test_auto_round_overrides_are_names_or_patterns(tmp_path):
    extra = {
        FIRST: {"group_size": 32},
        "down_proj": {"bits": 8},
        r"1\.mlp\.up": {"bits": 8},
        "layers.1.mlp.gate_proj": {"bits": 8},
    }
    options = {
        "group": lambda name: 32 if name == FIRST else 64,
        "bits": lambda name: 8 if "down" in name or "1.mlp" in name else 4,
    }
    folder = Folder.quantized(tmp_path, ROUND | {"sym": True, "extra_config": extra}, without_g_idx(as_gptq), **options)
    folder.check(qlinear.from_pretrained(tmp_path))


def side_file(name, *dropped):
    def change(folder):
        settings = {key: value for key, value in folder.config.pop("quantization_config").items() if key not in dropped}
        (folder.write() / name).write_text(json.dumps(settings))

    return change


def auto_gptq(folder):
    folder.tensors[f"{FIRST}.bias"] = torch.zeros(128).half()
    side_file("quantize_config.json", "quant_method")(folder)
    (folder.path / "model.safetensors").rename(folder.path / "gptq_model-4bit-64g.safetensors")


def from_windows(folder):
    (folder.path / "model.safetensors.index.json").write_text(json.dumps(folder.shard()))
    for path in folder.path.glob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()), indent=2), encoding="utf-8-sig", newline="\r\n")


def with_settings(**changes):
    return lambda folder: (folder.settings.update(changes), folder.write())


def sparse_config(folder):
    folder.config["quantization_config"] = {"quant_method": "gptq", "bits": 4, "group_size": 64}
    folder.config |= {"use_cache": None, "tie_word_embeddings": None}
    del folder.config["dtype"], folder.config["architectures"]
    (folder.write() / "generation_config.json").unlink()


def strangers(folder):
    folder.tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(32)
    (folder.write() / "other.safetensors").write_bytes(b"not weights")


@pytest.mark.parametrize(
    "change",
    [
        side_file("quantize_config.json"),
        auto_gptq,
        from_windows,
        sparse_config,
        strangers,
        with_settings(quant_method="GPTQ", checkpoint_format="GPTQ", sym=1, bits=4.0),
        with_settings(dynamic=None, sym=None, desc_act=None, checkpoint_format=None, pack_dtype=None),
    ],
)
def test_ordinary_variation_loads(tmp_path, change):
    folder = Folder.quantized(tmp_path, gptq_config(), as_gptq)
    change(folder)
    folder.check(qlinear.from_pretrained(tmp_path))


def test_a_side_file_completes_config_json(tmp_path):
    folder = Folder.quantized(tmp_path, gptq_config(sym=False), as_v2, zeros=True)
    (tmp_path / "quantize_config.json").write_text(json.dumps(folder.settings | {"checkpoint_format": "gptq_v2"}))
    folder.check(qlinear.from_pretrained(tmp_path))


def test_old_awq_configs_load(tmp_path):
    settings = {"w_bit": 4, "q_group_size": 64, "version": "GEMM", "zero_point": True, "modules_to_not_convert": None}
    folder = Folder.quantized(tmp_path, settings, as_awq, zeros=True)
    side_file("quant_config.json")(folder)
    folder.check(qlinear.from_pretrained(tmp_path))


def test_old_compressed_tensors_files_load(tmp_path):
    def store(codes):
        unset = torch.full(codes.g_idx.shape, -1, dtype=torch.int32)
        return as_packed_ct(codes) | {"weight_zero_point": codes.zeros.char(), "weight_g_idx": unset}

    settings = ct_config(strategy=None) | {"quantization_status": "frozen", "sparsity_config": {}}
    folder = Folder.quantized(tmp_path, settings, store, model=float_model())
    folder.config["compression_config"] = folder.config.pop("quantization_config")
    folder.check(qlinear.from_pretrained(folder.write()))


def test_an_awq_side_file_does_not_override_the_config(tmp_path):
    folder = Folder.quantized(tmp_path, {"quant_method": "awq", "bits": 4, "group_size": 64}, as_awq, zeros=True)
    (tmp_path / "quant_config.json").write_text(json.dumps({"w_bit": 4, "q_group_size": 128}))
    folder.check(qlinear.from_pretrained(tmp_path))
