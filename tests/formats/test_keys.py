"""Every key of a quantization config is applied, known to be harmless, or refused by name."""

import copy
import json
import re

import pytest

from qlinear.checkpoints.discovery import SIDE_CONFIGS, take_quantization
from qlinear.checkpoints.packed import packed_settings
from qlinear.checkpoints.registry import reader_for
from qlinear.formats.settings import CheckpointError, Settings
from tiny_checkpoints import ct_config, gptq_config

AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64}
ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 64}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
TOKEN = {"num_bits": 8, "strategy": "token", "dynamic": True}
RULES = {"dynamic": {"+:a": {"bits": 8}, "b": {"bits": 16}}, "extra_config": {"c": {"bits": 8}, "d": {"bits": 16}}}
FOLDED = {"type": "hadamard", "apply": [{"location": "weight_input", "targets": ["Linear"], "inverse": True}]}
CONFIGS = {
    "gptq": gptq_config(**RULES),
    "awq": AWQ | RULES,
    "auto-round": ROUND | RULES | {"spinquant_config": {"r1": True, "online_r1_rotation": False, "r2": True}},
    "fp8": FP8 | {"extra_config": RULES["extra_config"]},
    "compressed-tensors": ct_config(TOKEN)
    | {"sparsity_config": {"format": "dense"}, "transform_config": {"config_groups": {"r": FOLDED}}},
    "packed": packed_settings(),
}
each_format = pytest.mark.parametrize("settings", CONFIGS.values(), ids=CONFIGS)


@pytest.fixture
def read(tmp_path):
    def read(settings, side=None, name=SIDE_CONFIGS[0], **config):
        (tmp_path / name).write_text(json.dumps(side or {}))
        config = Settings(copy.deepcopy({"quantization_config": settings} | config), "config.json: ")
        return reader_for(take_quantization(config, lambda file: tmp_path / file if file == name else None))

    return read


def objects(value, name=""):
    """All that have keys of their own, unlike those that map names to objects."""
    if isinstance(value, dict) and name not in ("dynamic", "extra_config", "config_groups"):
        yield value
    for key, child in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield from objects(child, key)


@each_format
def test_an_unknown_key_is_refused_at_any_depth_unless_it_is_empty(read, settings):
    settings, name = copy.deepcopy(settings), read(settings).name
    for part in list(objects(settings)):
        for value in (True, 0, "on", [1], {"size": 32}):
            part["novelty"] = value
            with pytest.raises(CheckpointError, match=r"config.json: quantization_config\S*\.novelty is .* remove it"):
                read(settings)
        for value in (None, False, "", [], {}):
            part["novelty"] = value
            assert read(settings).name == name


@each_format
@pytest.mark.parametrize(
    "step",
    [
        {"rotation": "hadamard"},
        {"activation": {"mode": "w4afp8"}},
        {"adapter": {"name": "lora", "rank": 32}},
        {"rotation_config": {"block_size": 32}},
        {"hadamard_config": {"block_size": 32}},
        {"spinquant_config": {"r2": True}},  # R1 is online by default
        {"spinquant_config": {"r1": False, "r3": True}},
        {"spinquant_config": {"online_r1_rotation": False, "r4": True}},
    ],
)
def test_run_time_steps_are_refused_wherever_they_stand(read, settings, step):
    cause = rf"{next(iter(step))} is .*, which qlinear (lacks|does not add). Load it with"
    with pytest.raises(CheckpointError, match=f"config.json: quantization_config.{cause}"):
        read(settings | step)
    with pytest.raises(CheckpointError, match=f"text_config.quantization_config.{cause}"):
        read(settings, text_config={"quantization_config": settings | step})
    for name in SIDE_CONFIGS:
        for side in (step, settings | step, gptq_config(**step)):
            for own in (settings, settings | dict.fromkeys(step, False)):
                with pytest.raises(CheckpointError, match=f"{name}: {cause}"):
                    read(own, side, name)


@pytest.mark.parametrize("kind", sorted(CONFIGS.keys() - {"packed"}))
def test_an_unknown_key_in_a_side_file_is_refused(read, kind):
    with pytest.raises(CheckpointError, match=r"quantize_config\.json: novelty is 1"):
        read(CONFIGS[kind], CONFIGS[kind] | {"novelty": 1})


@pytest.mark.parametrize(
    ("settings", "change", "named"),
    [
        (gptq_config(), {"act_bits": 8}, "act_bits"),
        (gptq_config(), {"data_type": "nv_fp"}, "data_type"),
        (gptq_config(), {"method": "qqq"}, "method"),
        (gptq_config(), {"version": "marlin"}, "version"),
        (gptq_config(), {"meta": {"rotation": "random"}}, "meta.rotation"),
        (gptq_config(dynamic={}), {"dynamic": {"a": {"format": "gptq_v2"}}}, "dynamic.a.format"),
        (AWQ, {"pack_dtype": "int16"}, "pack_dtype"),
        (AWQ | {"version": "gemm"}, {"version": "gemv"}, "version"),
        (ROUND | {"act_bits": 16}, {"act_bits": 4}, "act_bits"),
        (ROUND, {"super_bits": 6}, "super_bits"),
        (ROUND, {"extra_config": {"a": {"bits": 16, "act_bits": 8}}}, "extra_config.a.act_bits"),
        (ROUND, {"extra_config": {"a": {"rotation_config": {"size": 32}}}}, "extra_config.a.rotation_config"),
        (FP8, {"store_dtype": "mxfp4"}, "store_dtype"),
        (FP8, {"weight_scale_semantics": "log"}, "weight_scale_semantics"),
        (FP8, {"act_bits": 4}, "act_bits"),
        (FP8, {"act_data_type": "int"}, "act_data_type"),
        (FP8, {"act_group_size": 32}, "act_group_size"),
        (FP8, {"act_dynamic": False}, "act_dynamic"),
        (FP8, {"extra_config": {"a": {"act_group_size": -1}}}, "extra_config.a.act_group_size"),
        (ct_config(), {"moe_sparsity_config": {"method": "prune"}}, "moe_sparsity_config"),
        (ct_config(), ct_config(actorder="random"), "weights.actorder"),
        (ct_config(), ct_config(sub_block_structure=[1, 32]), "weights.sub_block_structure"),
        (ct_config(), ct_config(TOKEN | {"scale_dtype": "torch.uint8"}), "input_activations.scale_dtype"),
        (ct_config(), {"config_groups": {"MXFP8": ["Linear"]}}, "config_groups.MXFP8"),
    ],
)
def test_values_that_change_the_maths_are_refused_in_either_file(read, settings, change, named):
    with pytest.raises(CheckpointError, match=rf"config\.json: quantization_config\S*{re.escape(named)} is "):
        read(settings | change)
    with pytest.raises(CheckpointError, match=rf"quantize_config\.json: \S*{re.escape(named)} is "):
        read(settings, settings | change)


@pytest.mark.parametrize(
    ("settings", "one", "other"),
    [
        (gptq_config(sym=False), {"checkpoint_format": "gptq"}, {"checkpoint_format": "gptq_v2"}),
        (gptq_config(), {"checkpoint_format": "gptq"}, {"format": "gptq_v2"}),
        (ROUND, {"packing_format": "auto_round:gptq"}, {"packing_format": "auto_round"}),
    ],
)
def test_files_that_disagree_on_the_version_are_refused(read, settings, one, other):
    for own, side in ((one, other), (other, one)):
        with pytest.raises(CheckpointError, match=r"quantize_config\.json: .* contradicts config\.json.* out of date"):
            read(settings | own, settings | side)


def test_only_our_own_gptq_config_overrules_the_version_in_a_side_file(read):
    own = gptq_config(sym=False, checkpoint_format="gptq_v2", lm_head=False, dynamic={"-:^lm_head$": {}})
    side = gptq_config(sym=False, checkpoint_format="gptq")
    assert read(own, side)._layout == "gptq_v2"
    with pytest.raises(CheckpointError, match="contradicts"):  # we never write zero points as v1
        read(own | {"checkpoint_format": "gptq"}, side | {"checkpoint_format": "gptq_v2"})


def filled(names):
    return dict.fromkeys(names.split(), 1)


TUNED_BY_AUTO_ROUND = {"data_type": "int", "act_bits": 16, "act_data_type": "float", "sym": True} | filled(
    "act_dynamic act_group_size act_sym amp autoround_version batch_size enable_minmax_tuning enable_norm_bias_tuning "
    "enable_quanted_input gradient_accumulate_steps iters low_gpu_mem_usage lr minmax_lr nsamples scale_dtype seqlen "
    "to_quant_block_names block_name_to_quantize provider static_kv_dtype"
)
OBSERVED = filled("observer observer_kwargs") | {"scale_dtype": "torch.bfloat16", "zp_dtype": "torch.int8"}


@pytest.mark.parametrize(
    "settings",
    [
        gptq_config(**filled("damp_percent static_groups true_sequential model_name_or_path model_file_base_name")),
        gptq_config(
            backend="auto",
            **filled("batch_size block_name_to_quantize cache_block_outputs dataset exllama_config max_input_length"),
            **filled("model_seqlen module_name_preceding_first_block modules_in_block_to_quantize pad_token_id"),
            **filled("tokenizer use_cuda_fp16 use_exllama disable_exllama act_group_aware"),
        ),
        gptq_config(method="gptq", meta={"quantizer": ["gptqmodel:7.7.0"], "mine": 1}, dynamic={"a": {"mse": 2.4}}),
        gptq_config(dynamic={"-:a": {"bits": 3}}, packing_format="auto_round:auto_gptq", **TUNED_BY_AUTO_ROUND),
        AWQ | {"backend": "autoawq"} | filled("do_fuse fuse_max_seq_len modules_to_fuse exllama_config desc_act"),
        AWQ | TUNED_BY_AUTO_ROUND | {"zero_point": False},
        ROUND | TUNED_BY_AUTO_ROUND | {"extra_config": {"a": {"bits": 16, "data_type": "float", "act_bits": 16}}},
        FP8 | filled("ignored_layers modules_to_convert dequantize is_checkpoint_fp8_serialized"),
        ct_config(TOKEN | OBSERVED, actorder="static", **OBSERVED) | filled("version global_compression_ratio"),
        ct_config({"num_bits": 16, "type": "float", "dynamic": True}),
        *(settings | {"kv_cache_scheme": {"num_bits": 8}, "ignore": ["mtp"]} for settings in CONFIGS.values()),
    ],
)
def test_what_the_producers_write_is_accepted(read, settings):
    assert read(settings, settings).name.lower() == settings.get("quant_method", "packed")
