"""Small checkpoints of every preset, format and kind of fusing, and what from_pretrained makes of each."""

import importlib.util
import json
import warnings
from functools import partial

import pytest
import torch
from fp4_checkpoints import Fp4Folder

import qlinear
from architectures import tiny_model
from qlinear.cli import main
from qlinear.scheme import presets
from tiny_checkpoints import (
    Folder,
    as_awq,
    as_gptq,
    as_packed_ct,
    as_unpacked,
    ct_config,
    float_model,
    gptq_config,
    is_projection,
    quantized_layers,
)

needs_vllm = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM; see make test-vllm")

TOKENS = (torch.arange(40) * 7 % 93 + 3).tolist()
# Short, since even in float32 a quantized input may round the other way, which spoils the rest of its text.
TEXTS = torch.tensor(TOKENS).view(-1, 4).tolist()
WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2}
SIZES = {
    "llama": WIDE,
    "qwen2": WIDE,
    "qwen3_moe": WIDE | {"moe_intermediate_size": 256},
    "mixtral": WIDE,
    "gpt_oss": WIDE,
}


def model_of(kind, **changes):
    return float_model(kind, **SIZES.get(kind, {}) | changes)


def saved(path, scheme="w4a16", kind="llama", sizes=None, model=None, rules=None, **options):
    (model or partial(model_of, kind, **sizes or {}))().bfloat16().save_pretrained(floats := path.with_suffix(".float"))
    if rules:
        layers = [{"match": match, "scheme": own} for match, own in rules.items()]
        (config := path.with_suffix(".json")).write_text(json.dumps({"scheme": scheme, "layers": layers}))
    qlinear.quantize_checkpoint(floats, path, config if rules else scheme, device="cpu", **options)


def packed(path, to="packed", **options):
    saved(path.with_suffix(".plain"), **options)
    main(["pack", str(path.with_suffix(".plain")), str(path), "--to", to, "--device", "cpu"])


def written(path, settings, store, kind="llama", sizes=None, **options):
    return Folder.quantized(path, settings, store, kind, model=model_of(kind, **sizes or {}), **options)


def with_one_order(path, kind):
    """As GPTQ gives layers that read one input."""
    folder = written(path, gptq_config(desc_act=True), as_gptq, kind, act_order=True)
    for name in folder.tensors:
        first = name.replace("k_proj", "q_proj").replace("v_proj", "q_proj").replace("up_proj", "gate_proj")
        folder.tensors[name] = folder.tensors[first if name.endswith("g_idx") else name]
    folder.write()


def with_static_scales(path, **options):
    settings = {"quant_method": "fp8", "activation_scheme": "static"}

    def store(codes):
        return as_unpacked(codes) | {"input_scale": 0.02 + 0.02 * torch.rand(())}

    written(path, settings, store, fp8=True, group=-1, rows=-1, **options)


def with_head(path, sizes):
    """Its vocabulary is one that vLLM pads."""

    def chosen(name):
        return is_projection(name) or name == "lm_head"

    return written(path, gptq_config(lm_head=True), as_gptq, sizes=sizes, chosen=chosen)


FP8_BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}
CASES = {
    **{f"llama-{scheme}": partial(saved, scheme=scheme) for scheme in presets()},
    **{f"moe-{scheme}": partial(saved, scheme=scheme, kind="qwen3_moe") for scheme in presets()},
    # Each of these architectures rearranges its weights, or names them, in a way of its own.
    **{kind: partial(saved, kind=kind, group_size=32) for kind in ("qwen2", "phi3", "gpt2", "gpt_neox", "falcon")},
    "gpt_neox-fp8-block": partial(
        saved, scheme="fp8-block", kind="gpt_neox", sizes={"hidden_size": 256, "intermediate_size": 256}
    ),
    "mixtral": partial(saved, kind="mixtral"),
    "gpt_oss": partial(saved, kind="gpt_oss"),
    "gpt_oss-own-format": partial(saved, scheme="mxfp4", kind="gpt_oss"),
    "packed": packed,
    "packed-moe": partial(packed, scheme="fp8-block", kind="qwen3_moe"),
    "mixed-gptq": partial(packed, to="gptq", rules={"self_attn": "w8a16"}),
    "awq": partial(written, settings={"quant_method": "awq", "group_size": 64}, store=as_awq, zeros=True),
    "gptq-zeros": partial(written, settings=gptq_config(sym=False), store=as_gptq, zeros=True),
    "act-order": partial(with_one_order, kind="llama"),
    "act-order-moe": partial(with_one_order, kind="qwen3_moe"),
    "act-order-apart": partial(written, settings=ct_config(actorder="group"), store=as_packed_ct, act_order=True),
    "modelopt": partial(Fp4Folder.single, algorithm="NVFP4", kind="mixtral"),
    "w4a8-groups-of-64": partial(saved, scheme="w4a8-fp8", group_size=64),
    "ragged-blocks": partial(
        written,
        settings=FP8_BLOCKS,
        store=partial(as_unpacked, scale="weight_scale_inv"),
        sizes={"hidden_size": 192, "head_dim": 64, "num_key_value_heads": 1, "intermediate_size": 256},
        **{"fp8": True, "group": 128, "rows": 128},
    ),
    "static-scales": with_static_scales,
    "parts-differ": partial(saved, kind="qwen2", rules={"k_proj": "w8a16", "up_proj": "w4a16-asym"}, skip=["v_proj"]),
    "float-layers": partial(saved, skip=["layers.0"]),
    "head": partial(with_head, sizes={"vocab_size": 104}),
}
# These need kernels of vLLM's own.
ENGINE_CASES = CASES | {
    "float-experts": partial(saved, kind="mixtral", skip=["layers.0"]),
    "smollm3": partial(saved, model=partial(tiny_model, "SmolLM3ForCausalLM")),  # vLLM runs transformers' own class
    "deepseek": partial(
        saved,
        model=partial(
            tiny_model,
            "DeepseekV3ForCausalLM",
            **{"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "head_dim": 64},
            **{
                "topk_method": "noaux_tc",
                "scoring_func": "sigmoid",
                "num_attention_heads": 16,
                "num_key_value_heads": 16,
            },
        ),
    ),
}


def make(name, root):
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        ENGINE_CASES[name](root / name)
    return root / name


@torch.no_grad()
def expected(folder, device, dtype, scheme=None, texts=TEXTS):
    """The logits, and whether any layer quantizes its input. In vLLM, fp8-tensor scales each token by itself."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        scheme = "fp8-channel" if "fp8-tensor" in folder.name else scheme
        model = qlinear.from_pretrained(folder, scheme, device_map=device, dtype=dtype)
        logits = model(torch.tensor(texts, device=device)).logits.flatten(0, 1).float().cpu()
    return logits, any(layer.scheme.activations for layer in quantized_layers(model).values())


def usual_error(found, wanted):
    """Of each token, against the spread of its logits. The median, since rounding may send a few to another expert."""
    return float(((found - wanted).square().mean(-1).sqrt() / wanted.std(-1)).median())


def rounding_bound(quantizes_inputs):
    """For bfloat16. A weight that is misread, or in the wrong place, gives about 1."""
    return 0.1 if quantizes_inputs else 0.02
