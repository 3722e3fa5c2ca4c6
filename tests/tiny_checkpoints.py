"""Small checkpoints in every format, written field by field with code that shares nothing with the package."""

import copy
import json
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

from helpers import E4M3
from qlinear import QuantLinear
from qlinear.cli import main

SHARED = Path(os.environ.get("QLINEAR_CHECKPOINTS", Path(__file__).parents[2] / "shared" / "checkpoints"))
needs_shared = pytest.mark.skipif(
    not SHARED.is_dir(), reason="QLINEAR_CHECKPOINTS names no folder of the real tools' checkpoints"
)

SMALL = {"vocab_size": 96, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 2}
DECODER = SMALL | {"hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 2}
GROUPED = DECODER | {"num_key_value_heads": 1}
MOE = GROUPED | {"num_experts_per_tok": 2}
CONFIGS = {
    "llama": GROUPED | {"tie_word_embeddings": False},
    "qwen2": GROUPED | {"tie_word_embeddings": True},
    "qwen3": GROUPED | {"head_dim": 32},
    "mistral": GROUPED,
    "phi3": GROUPED,
    "gpt2": SMALL | {"n_embd": 128, "n_layer": 2, "n_head": 2},
    "gpt_neox": DECODER,
    "falcon": DECODER,
    "mixtral": MOE | {"num_local_experts": 4},
    "qwen3_moe": MOE | {"num_experts": 4, "moe_intermediate_size": 64, "head_dim": 64},
    "gpt_oss": MOE | {"num_local_experts": 4, "head_dim": 64},
}
TOKENS = torch.arange(24).view(2, 12) * 7 % 93 + 3
FIRST = "model.layers.0.self_attn.q_proj"


def float_model(kind="llama", **changes):
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **CONFIGS[kind] | changes)
    )
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1 or name.endswith("bias"):
                parameter.add_(torch.randn_like(parameter) * 0.1)  # biases start at zero, which would hide a lost one
    return model.eval()


def add_tokenizer(path, chat_template=None):
    """The words t0 to t95 are its tokens; any other word is t0."""
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"t{index}": index for index in range(96)}, "t0"))
    end = tokenizers.AddedToken("t1", single_word=True, special=True)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=end, chat_template=chat_template
    )
    tokenizer.save_pretrained(path)
    return tokenizer


def failure(*arguments):
    """The message or the status that the command exits with."""
    with pytest.raises(SystemExit) as stop:
        main(list(map(str, arguments)))
    return stop.value.code


def quantized_layers(model):
    return {name: module for name, module in model.named_modules() if isinstance(module, QuantLinear)}


@torch.no_grad()
def logits(model):
    return model(TOKENS.to(model.device)).logits.float().cpu()


def distance(found, expected):
    return float((found - expected).norm() / expected.norm())


def assert_same_layers(found, expected):
    found, expected = quantized_layers(found), quantized_layers(expected)
    assert found.keys() == expected.keys() and found
    for name, layer in found.items():
        assert torch.equal(layer.dequantize().cpu(), expected[name].dequantize().cpu()), name


def bits_in(folder):
    tensors = load_file(folder / "model.safetensors")
    return {name: (one.dtype, one.flatten().view(torch.uint8).numpy().tobytes()) for name, one in tensors.items()}


def words(fields, bits, order=None):
    """Unsigned [rows, count] to int32 words along the last dimension."""
    per_word = 32 // bits
    fields = np.pad(fields.numpy().astype(np.uint32), ((0, 0), (0, -fields.shape[1] % per_word)))
    shifted = [fields[:, source::per_word] << bits * slot for slot, source in enumerate(order or range(per_word))]
    return torch.from_numpy(np.bitwise_or.reduce(shifted).view(np.int32))


@dataclass
class Codes:
    """A random quantized weight, with signed codes and zeros."""

    values: torch.Tensor
    scales: torch.Tensor
    zeros: torch.Tensor
    g_idx: torch.Tensor
    bits: int
    weight: torch.Tensor

    @classmethod
    def random(cls, n, k, bits=4, group=64, rows=1, zeros=False, act_order=False, fp8=False, dtype=torch.float16):
        limit, group, rows = 2 ** (bits - 1), k if group == -1 else group, n if rows == -1 else rows
        shape = (-(-n // rows), -(-k // group))
        values = (torch.randn(n, k) * 60).to(E4M3) if fp8 else torch.randint(-limit, limit, (n, k))
        scales = ((torch.rand(shape) + 0.5) * (0.04 / (128 if fp8 else limit))).to(dtype)
        zeros = torch.randint(-limit, limit, shape) if zeros else torch.zeros(shape, dtype=torch.long)
        g_idx, blocks = (torch.randperm(k) if act_order else torch.arange(k)) // group, torch.arange(n) // rows
        weight = (values.float() - zeros[blocks][:, g_idx]) * scales.float()[blocks][:, g_idx]
        return cls(values, scales, zeros, g_idx, bits, weight)

    def unsigned(self, tensor):
        return tensor + 2 ** (self.bits - 1)


def as_gptq(codes, v2=False):
    zeros = words(codes.unsigned(codes.zeros).T, codes.bits)
    return {
        "qweight": words(codes.unsigned(codes.values), codes.bits).T,
        "qzeros": zeros if v2 else zeros - (0x11111111 if codes.bits == 4 else 0x01010101),
        "scales": codes.scales.T,
        "g_idx": codes.g_idx.int(),
    }


def as_awq(codes):
    order = (0, 2, 4, 6, 1, 3, 5, 7)
    qweight, qzeros = (words(codes.unsigned(part).T, 4, order) for part in (codes.values, codes.zeros))
    return {"qweight": qweight, "qzeros": qzeros, "scales": codes.scales.T}


def as_packed_ct(codes):
    tensors = {
        "weight_packed": words(codes.unsigned(codes.values), codes.bits),
        "weight_scale": codes.scales,
        "weight_shape": torch.tensor(codes.values.shape),
    }
    if codes.zeros.any():
        tensors["weight_zero_point"] = words(codes.unsigned(codes.zeros).T, codes.bits).T
    if not torch.equal(codes.g_idx, codes.g_idx.sort().values):
        tensors["weight_g_idx"] = codes.g_idx.int()
    return tensors


def as_unpacked(codes, scale="weight_scale"):
    values = codes.values if codes.values.dtype == E4M3 else codes.values.to(torch.int8)
    return {"weight": values, scale: codes.scales} | (
        {"weight_zero_point": codes.zeros.char()} if codes.zeros.any() else {}
    )


def gptq_config(**changes):
    return {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": True, "desc_act": False} | changes


def ct_group(inputs=None, targets=("Linear",), **weights):
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 64} | weights
    return {"targets": list(targets), "weights": weights, "input_activations": inputs}


def ct_config(inputs=None, format="pack-quantized", **weights):
    groups = {"group_0": ct_group(inputs, **weights)}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups, "ignore": ["lm_head"]}


def is_projection(name):
    return (".layers." in name or ".h." in name) and not name.endswith((".gate", ".router"))


class Folder:
    """A checkpoint whose config and tensors can be changed before `write`."""

    def __init__(self, path):
        self.path = path
        self.config = json.loads((path / "config.json").read_text())
        self.tensors = {name: tensor.clone() for name, tensor in load_file(path / "model.safetensors").items()}

    @classmethod
    def quantized(cls, path, settings, store, kind="llama", chosen=is_projection, model=None, **options):
        """`options` go to Codes.random, and may be functions of the layer's name. `twin` is the model in floats."""
        (model or float_model(kind)).save_pretrained(path)
        folder, stored = cls(path), {}
        for name, weight in folder.tensors.items():
            if weight.ndim == 2 and name.endswith(".weight") and chosen(prefix := name.removesuffix(".weight")):
                own = {key: value(prefix) if callable(value) else value for key, value in options.items()}
                codes = Codes.random(*(weight.T if kind == "gpt2" else weight).shape, **own)
                folder.tensors[name] = codes.weight.T if kind == "gpt2" else codes.weight
                stored[prefix] = codes
        folder.twin = transformers.AutoModelForCausalLM.from_pretrained(folder.write(), disable_mmap=True)
        for prefix, codes in stored.items():
            del folder.tensors[f"{prefix}.weight"]
            folder.tensors |= {f"{prefix}.{suffix}": tensor for suffix, tensor in store(codes).items()}
        folder.codes, folder.config["quantization_config"] = stored, copy.deepcopy(settings)
        folder.write()
        return folder

    @property
    def settings(self):
        return self.config["quantization_config"]

    def write(self):
        (self.path / "config.json").write_text(json.dumps(self.config))
        (self.path / "model.safetensors").unlink(missing_ok=True)
        tensors = {name: tensor.contiguous().clone() for name, tensor in self.tensors.items()}
        save_file(tensors, self.path / "model.safetensors", {"format": "pt"})
        return self.path

    def shard(self):
        """Alternate tensors go to two files, which splits every module. Returns the index, not yet written."""
        (self.write() / "model.safetensors").unlink()
        homes = {name: f"part-{index % 2}.safetensors" for index, name in enumerate(sorted(self.tensors))}
        for file in set(homes.values()):
            save_file(
                {name: self.tensors[name].contiguous() for name in homes if homes[name] == file}, self.path / file
            )
        return {"weight_map": homes}

    def check(self, model, bound=1e-5):
        for name, layer in quantized_layers(model).items():
            assert name not in self.codes or torch.equal(layer.dequantize().cpu(), self.codes[name].weight), name
        assert len(quantized_layers(model)) == len(self.codes)
        assert distance(logits(model), logits(self.twin)) < bound
