"""Small FP4 and ModelOpt checkpoints, dense and MoE, written with code that shares nothing with the package."""

import copy
import re

import torch
import transformers

from helpers import E4M3, SCHEMES, fp4_weight, random_fp4
from tiny_checkpoints import Codes, Folder, ct_config, float_model, is_projection


def pairs(values):
    return (values[..., 0::2].int() + 16 * values[..., 1::2].int()).to(torch.uint8)


def random_layer(algorithm, n, k, shared=None):
    """A weight, and its tensors as ModelOpt names them. `shared` is the global scale, or FP8's only one."""
    if algorithm.startswith("FP8"):
        rows, group = {"FP8": (-1, -1), "FP8_PER_CHANNEL_PER_TOKEN": (1, -1), "FP8_PB_WO": (128, 128)}[algorithm]
        codes = Codes.random(n, k, fp8=True, rows=rows, group=group, dtype=torch.float32)
        if algorithm != "FP8":
            scales = codes.scales[:, 0] if rows == 1 else codes.scales[:, None, :, None]
            return codes.weight, {"weight": codes.values, "weight_scale": scales}
        scale = codes.scales[0, 0] if shared is None else shared
        return codes.values.float() * scale, {
            "weight": codes.values,
            "weight_scale": scale,
            "input_scale": torch.tensor(0.02),
        }
    scheme = algorithm.removeprefix("W4A16_").lower()
    values, scales, *_ = random_fp4(scheme, n, k, "cpu")
    tensors = {"weight": pairs(values), "weight_scale": scales}
    if scheme == "mxfp4":
        return fp4_weight(values, scales).float(), tensors
    tensors["weight_scale_2"] = (torch.rand(()) + 0.5) * 1e-4 if shared is None else shared
    tensors |= {"input_scale": torch.rand(()) / 100} if algorithm == "NVFP4" else {}
    steps = (scales.float() * tensors["weight_scale_2"]).repeat_interleave(16, 1)
    return fp4_weight(values, torch.ones_like(scales.float()).to(E4M3)).float() * steps, tensors


def as_compressed_tensors(weight, tensors):
    """Its global scales divide."""
    renamed = {"weight_packed": tensors["weight"], "weight_scale": tensors["weight_scale"]}
    for theirs, ours in (("weight_scale_2", "weight_global_scale"), ("input_scale", "input_global_scale")):
        renamed |= {ours: 1 / tensors[theirs][None]} if theirs in tensors else {}
    if "weight_global_scale" in renamed:
        values = torch.stack([tensors["weight"] % 16, tensors["weight"] // 16], -1).flatten(1)
        steps = (tensors["weight_scale"].float() / renamed["weight_global_scale"]).repeat_interleave(16, 1)
        weight = fp4_weight(values, torch.ones_like(tensors["weight_scale"].float()).to(E4M3)).float() * steps
    return weight, renamed


def ct_fp4_config(algorithm):
    scheme = algorithm.removeprefix("W4A16_").lower()
    strategy = "tensor_group" if scheme == "nvfp4" else "group"
    weights = {"num_bits": 4, "type": "float", "strategy": strategy, "group_size": SCHEMES[scheme][2]}
    inputs = None if "A16" in algorithm else weights | {"dynamic": "local" if scheme == "nvfp4" else True}
    return ct_config(inputs, f"{scheme}-pack-quantized", **weights)


def modelopt_config(algorithms):
    """From each layer's algorithm."""
    if len(set(algorithms.values())) == 1:
        return {"quant_method": "modelopt", "quant_algo": next(iter(algorithms.values())), "ignore": ["lm_head"]}
    layers = {name: {"quant_algo": algorithm} for name, algorithm in algorithms.items()}
    return {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}


class Fp4Folder(Folder):
    """`weights` has each quantized layer's by its name in the files, and `twin` is the model in floats."""

    def finish(self, stored, settings):
        self.twin = transformers.AutoModelForCausalLM.from_pretrained(self.write(), disable_mmap=True)
        for replaced, tensors in stored.items():
            del self.tensors[replaced]
            self.tensors |= tensors
        self.config["quantization_config"] = copy.deepcopy(settings)
        self.write()
        return self

    @classmethod
    def single(cls, path, algorithm, kind="llama", compressed_tensors=False):
        """Layers and experts one by one. `algorithm` may be a function of the layer's name."""
        float_model(kind, hidden_size=256 if algorithm == "FP8_PB_WO" else 128).save_pretrained(path)
        folder, stored, algorithms = cls(path), {}, {}
        folder.weights = {}
        for name, weight in folder.tensors.items():
            if weight.ndim == 2 and name.endswith(".weight") and is_projection(prefix := name.removesuffix(".weight")):
                algorithms[prefix] = algorithm(prefix) if callable(algorithm) else algorithm
                made = random_layer(algorithms[prefix], *weight.shape)
                folder.weights[prefix], tensors = as_compressed_tensors(*made) if compressed_tensors else made
                folder.tensors[name] = folder.weights[prefix]
                stored[name] = {f"{prefix}.{suffix}": tensor for suffix, tensor in tensors.items()}
        return folder.finish(stored, ct_fp4_config(algorithm) if compressed_tensors else modelopt_config(algorithms))

    @classmethod
    def stacked(cls, path, model, algorithm):
        """Only the experts, whose floats are [experts, K, N]. The algorithm "gpt-oss" stands for its own format."""
        model.save_pretrained(path, save_original_format=False)
        folder, stored = cls(path), {}
        for name, stack in folder.tensors.items():
            if re.search(r"experts\.(gate_up|down)_proj$", name):
                shared, own = (torch.rand(()) + 0.5) * 1e-4, "MXFP4" if algorithm == "gpt-oss" else algorithm
                weights, tensors = zip(*(random_layer(own, *one.T.shape, shared) for one in stack), strict=True)
                folder.tensors[name] = torch.stack(weights).mT
                parts = {role: torch.stack([one[role] for one in tensors]) for role in tensors[0]}
                if algorithm == "gpt-oss":
                    stored[name] = {
                        f"{name}_blocks": parts["weight"].unflatten(2, (-1, 16)),
                        f"{name}_scales": parts["weight_scale"],
                    }
                    continue
                parts = {
                    role: one.mT if one.ndim == 3 else one if one.ndim == 2 else one[0] for role, one in parts.items()
                }
                parts |= {"input_scale": torch.tensor(0.02)} if "input_scale" in parts else {}
                stored[name] = {f"{name}_{role}".removesuffix("_weight"): one for role, one in parts.items()}
        return folder.finish(
            stored, {"quant_method": "mxfp4"} if algorithm == "gpt-oss" else modelopt_config({"": algorithm})
        )
