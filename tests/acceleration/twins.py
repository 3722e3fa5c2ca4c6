"""A plain model beside its accelerated twin."""

import copy

import torch

import qlinear
from tiny_checkpoints import TOKENS, distance, float_model

GREEDY = {"do_sample": False, "min_new_tokens": 6, "max_new_tokens": 6}
PADDED = torch.tensor([[1] * 12, [0] * 5 + [1] * 7])


def pair(device, kind="llama", scheme="w4a16", **changes):
    """A model and its accelerated twin: exact on a CPU, in fp16 on a GPU. Large weights make attention matter."""
    model = float_model(kind, initializer_range=0.1, num_attention_heads=4, num_key_value_heads=2, **changes)
    model.to(device, torch.float32 if device == "cpu" else torch.float16)
    if scheme:
        qlinear.quantize_model(model, scheme, skip="lm_head")
    return model, qlinear.accelerate(copy.deepcopy(model))


def generate(model, tokens=TOKENS, mask=None, **options):
    mask = torch.ones_like(tokens) if mask is None else mask
    options = GREEDY | {"output_logits": True, "return_dict_in_generate": True} | options
    return model.generate(tokens.to(model.device), attention_mask=mask.to(model.device), **options)


def programs_of(fast):
    return [program for variants in fast.forward._paths.programs._found.values() for program in variants]


def cache_of(output):
    return output["cache" if "cache" in output else "past_key_values"]


@torch.no_grad()
def assert_follows(plain, output, mask=None):
    """Scores the generated text in one plain pass, so that a near-tie between tokens cannot fail the test."""
    found, text = torch.stack(output.logits, dim=1), output.sequences[:, :-1]
    real = torch.ones_like(text)
    if mask is not None:
        real[:, : mask.shape[1]] = mask.to(real.device)
    expected = plain(text, attention_mask=real, position_ids=(real.cumsum(1) - 1).clamp(min=0)).logits
    assert distance(found, expected[:, -found.shape[1] :].float()) < (1e-5 if plain.dtype == torch.float32 else 1e-2)
