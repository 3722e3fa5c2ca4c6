"""Tiny random models of every architecture in transformers that shrinks by the usual config keys."""

import warnings

import torch
import transformers
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from tiny_checkpoints import TOKENS

CLASSES = sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values(), *MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.values()})
MOST_PARAMETERS = 25_000_000
SIZES = {
    128: "hidden_size d_model n_embd embed_dim dim emb_dim embedding_size embedding_dim word_embed_proj_dim "
    "intermediate_size ffn_dim ffn_hidden_size n_inner d_ff d_inner decoder_ffn_dim encoder_ffn_dim out_hidden_size "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp "
    "expert_ffn_hidden_size moe_shared_expert_intermediate_size dense_intermediate_size attention_hidden_size "
    "first_dense_intermediate_size shared_experts_intermediate_size share_expert_dim moe_hidden_size "
    "unpadded_vocab_size vocab_size vocab_size_per_layer_input max_position_embeddings "
    "n_positions lru_width mamba_d_ssm",
    64: "q_lora_rank kv_lora_rank hidden_size_per_layer_input index_head_dim o_lora_rank",
    32: "head_dim global_head_dim v_head_dim d_kv kv_channels linear_key_head_dim linear_value_head_dim "
    "swa_head_dim linear_head_dim",
    16: "qk_nope_head_dim qk_rope_head_dim rotary_dim mamba_d_state ssm_state_size mamba_chunk_size chunk_size",
    4: "num_attention_heads num_key_value_heads n_head n_heads num_heads decoder_attention_heads "
    "encoder_attention_heads linear_num_key_heads linear_num_value_heads index_n_heads mamba_n_heads "
    "swa_num_attention_heads swa_num_key_value_heads linear_num_heads index_num_heads "
    "num_experts num_local_experts n_routed_experts moe_num_experts",
    2: "num_hidden_layers n_layer n_layers num_layers num_decoder_layers decoder_layers encoder_layers depth "
    "num_experts_per_tok num_experts_per_token moe_k moe_topk top_k_experts",
    1: "n_group topk_group first_k_dense_replace n_shared_experts",
    0: "num_kv_shared_layers",
}
SIZE_OF = {key: size for size, keys in SIZES.items() for key in keys.split()}


CHANGES = {  # where the default does not shrink, or has no experts
    "GPTNeoForCausalLM": {"attention_types": [[["global", "local"], 1]], "window_size": 6},
    "Gemma4ForCausalLM": {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 128},
}
NEEDED = ("head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts", "n_shared_experts")


def _shrunk(config):
    """The keywords that make this config tiny."""
    values, changes = config.to_dict(), {}
    for key, value in values.items():
        if isinstance(part := vars(config).get(key), transformers.PreTrainedConfig):
            changes[key] = _shrunk(part) | {"model_type": part.model_type}
        elif (key in SIZE_OF and type(value) is int and value > 0) or (key in NEEDED and value is None):
            changes[key] = SIZE_OF[key]
        elif key in ("bos_token_id", "eos_token_id", "pad_token_id") and value is not None:
            changes[key] = 1
        elif isinstance(value, list) and len(value) == values.get("num_hidden_layers"):
            changes[key] = [value[0], next((one for one in value if one != value[0]), value[0])]
    if values.get("qk_rope_head_dim") and "head_dim" in changes:  # latent attention rotates only that part
        changes["head_dim"] = SIZE_OF["qk_rope_head_dim"]
    return changes


@torch.no_grad()
def run(model):
    return model(
        input_ids=TOKENS, use_cache=False, **{"labels": TOKENS} if model.config.is_encoder_decoder else {}
    ).logits.float()


def tiny_model(name, **changes):
    """In bfloat16, or None if it does not run at this size."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            kind = getattr(transformers, name)
            sizes = _shrunk(kind.config_class())
            for key, value in (CHANGES.get(name, {}) | changes).items():
                sizes[key] = sizes[key] | value if key.endswith("_config") else value
            config = kind.config_class(**sizes)
            with torch.device("meta"):
                if kind._from_config(config).num_parameters() > MOST_PARAMETERS:
                    return None
            model = kind._from_config(config, dtype=torch.bfloat16).eval()
            return model if run(model).isfinite().all() else None
    except Exception:
        return None
