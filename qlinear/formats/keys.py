"""The config keys that several producers share and no reader applies: those that change nothing, and those refused."""

from qlinear.formats.settings import Settings
from qlinear.notices import some_of

REMEDY = "Load it with the tool that wrote it, or quantize the float model with qlinear"
ROTATION = "the inputs need a rotation at run time, which qlinear lacks"
RUN_TIME_STEPS = {
    "rotation": ROTATION,
    "rotation_config": ROTATION,
    "hadamard_config": ROTATION,
    "spinquant_config": ROTATION,
    "activation": "the activations follow a recipe of GPTQModel's, which qlinear lacks",
    "adapter": "the weights need a low-rank correction at run time, which qlinear does not add",
    "moe_sparsity_config": "each layer has its own number of experts, which qlinear cannot build",
}

# The cache and attention stay 16-bit, and no linear layer depends on these.
KV_CACHE = """
    kv_cache_scheme kv_cache_dtype kv_cache_quant_algo attention_input_activations attention_groups
    kv_cache_quantized_layers kv_cache_schema_version kv_cache_deployment_supported
    static_kv_dtype static_kv_granularity static_attention_dtype static_attention_granularity
"""
# The tensors say which modules are quantized.
CHOICE_OF_LAYERS = """
    ignore ignored_layers modules_to_not_convert modules_to_convert modules_in_block_to_quantize lm_head
    lm_head_quantized block_name_to_quantize to_quant_block_names quant_block_list supported_types
"""
PROVENANCE = "provider autoround_version model_name_or_path model_file_base_name"
# How the weights were found. GPTQModel's are also allowed in a `dynamic` rule.
GPTQ_TUNING = """
    damp_percent damp_auto_increment static_groups true_sequential act_group_aware mse v2 v2_alpha gptaq foem hessian
    fallback failsafe smooth smoother pack_impl hyb_act
    dataset tokenizer batch_size pad_token_id model_seqlen cache_block_outputs module_name_preceding_first_block
"""
AUTO_ROUND_TUNING = """
    iters lr minmax_lr seqlen nsamples n_samples batch_size train_bs gradient_accumulate_steps amp dataset scale_dtype
    low_gpu_mem_usage enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input use_quant_input regex_config
"""
# Which of another loader's kernels to use.
KERNEL_CHOICE = """
    backend use_cuda_fp16 use_exllama disable_exllama exllama_config max_input_length
    do_fuse fuse_max_seq_len modules_to_fuse dequantize run_compressed use_optimized_inference
"""
AUTO_ROUND_ACTIVATIONS = "act_bits act_data_type act_group_size act_sym act_dynamic"


def refuse_unaccounted(settings: Settings) -> None:
    """Once a reader has read its keys: any other, at any depth, must be empty or known to change nothing."""
    settings.accept(KV_CACHE, CHOICE_OF_LAYERS, PROVENANCE, KERNEL_CHOICE)
    _accept_folded_rotations(settings)
    for part, keys in settings.unread():
        if step := next((key for key in keys if key in RUN_TIME_STEPS), None):
            raise part.refusal(step, f"{RUN_TIME_STEPS[step]}. {REMEDY}")
        others = some_of([key[:50] for key in keys[1:]])
        raise part.refusal(
            keys[0],
            f"qlinear does not know this key{others and f' (nor these{others})'}, and it may change the result. "
            f"{REMEDY}. If the key only records how the weights were made, remove it from the file",
        )


def accept_all_but_run_time_steps(settings: Settings) -> None:
    settings.read |= settings.values.keys() - RUN_TIME_STEPS.keys()


def _accept_folded_rotations(settings: Settings) -> None:
    """SpinQuant's R2, and R1 unless it is online, are multiplied into the weights. The defaults are auto-round's."""
    if not isinstance(settings.values.get("spinquant_config"), dict):
        return
    spin = settings.section("spinquant_config")
    online = [spin.get(key, bool, False) for key in ("r3", "r4")]
    online.append(spin.get("r1", bool, True) and spin.get("online_r1_rotation", bool, True))
    if spin.values and any(online):
        raise settings.refusal("spinquant_config", f"{ROTATION}. {REMEDY}")
    spin.accept(
        "r2 online_r1_rotation random_r1 random_r2 random_r3 random_r4 trainable_rotation rotation_size algorithm",
        "head_dim hidden_size intermediate_size",
    )
