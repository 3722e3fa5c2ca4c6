"""What torchrun starts for test_parallel.py, which calls `observe` in one process too, and compares."""

import sys
import warnings
from pathlib import Path

import torch
import transformers
from transformers.distributed import DistributedConfig

import qlinear
from tiny_checkpoints import TOKENS, logits, quantized_layers


def observe(model):
    tokens = TOKENS.to(model.device)
    embedded = model.requires_grad_(False).get_input_embeddings()(tokens).requires_grad_()
    model(inputs_embeds=embedded, labels=tokens).loss.backward()
    lone = embedded.detach()[:1, :1].requires_grad_()  # which leaves some rank's experts without a token
    model(inputs_embeds=lone).logits.square().sum().backward()
    return {
        "logits": logits(model),
        "gradient": embedded.grad,
        "lone gradient": lone.grad,
        "tokens": model.generate(tokens, max_new_tokens=3, min_new_tokens=3, do_sample=False),
        "weights": {name: layer.dequantize() for name, layer in quantized_layers(model).items()},
    }


def generate_with_static_cache(model, folder):
    return model.generate(TOKENS, max_new_tokens=3, min_new_tokens=3, do_sample=False, cache_implementation="static")


def compile_whole(model, folder):
    for name in ("model.layers.0.mlp", "model.layers.1.mlp", "lm_head"):
        model.get_submodule(name).compile(fullgraph=True, backend="aot_eager")
    return observe(model)


def add_adapter(model, folder):
    import peft

    peft.get_peft_model(model, peft.LoraConfig())


ACTIONS = {
    "observe": lambda model, folder: observe(model),
    "static cache": generate_with_static_cache,
    "compile": compile_whole,
    "save": lambda model, folder: model.save_pretrained(folder / "saved"),
    "quantize": lambda model, folder: qlinear.quantize_model(model),
    "adapt": add_adapter,
}


def load(folder, distributed=None, through_transformers=False, **keywords):
    keywords |= {} if distributed is None else {"distributed_config": DistributedConfig(**distributed)}
    # In float32, the order of a sum could tip an 8-bit activation over to the next code.
    keywords.setdefault("dtype", torch.float64)
    loader = transformers.AutoModelForCausalLM if through_transformers else qlinear
    return loader.from_pretrained(folder, **keywords)


def attempt(folder, action="observe", **keywords):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            outcome = {"result": ACTIONS[action](load(folder, **keywords), folder)}
        except ValueError as error:
            outcome = {"error": str(error)}
    return outcome | {"notices": [str(one.message) for one in caught if str(one.message).startswith("qlinear")]}


if __name__ == "__main__":
    home = Path(sys.argv[1])
    torch.distributed.init_process_group("gloo")
    jobs = torch.load(home / "jobs.pt", weights_only=False)
    torch.save({name: attempt(**job) for name, job in jobs.items()}, home / f"rank{torch.distributed.get_rank()}.pt")
    torch.distributed.destroy_process_group()
