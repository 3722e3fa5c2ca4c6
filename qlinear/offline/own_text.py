"""Has a model write its own calibration text."""

import gc
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import GenerationConfig
from transformers.utils.logging import tqdm

from qlinear.checkpoints.read import Checkpoint
from qlinear.corpus.windows import window_start
from qlinear.hf.load import from_pretrained

SELF = "self"
CACHE_BYTES, MOST_ROWS = 4 << 30, 256  # of one batch
# Not cuDNN, which makes a new plan for every length.
ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def can_write(model: Any) -> bool:
    return bool(model.can_generate()) and not model.config.is_encoder_decoder


def own_windows(
    checkpoint: Checkpoint, trusted: bool, tokenizer: Any, count: int, length: int, device: torch.device
) -> Tensor:
    on_cpu = device.type == "cpu"
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "qlinear")  # the plan has said what concerns the result
        model = from_pretrained(
            checkpoint.name,
            dtype=torch.float32 if on_cpu else "auto",
            device_map=device if on_cpu or device.index is not None else "auto",  # which offloads what does not fit
            trust_remote_code=trusted,
            **checkpoint.hub,
        )
    with torch.random.fork_rng([] if on_cpu else range(torch.cuda.device_count())), sdpa_kernel(ATTENTION):
        torch.manual_seed(0)
        windows = _sample(model, tokenizer, count, length)
    del model
    gc.collect()  # its hooks refer to it in circles, and calibration needs the room
    return windows


def _sample(model: Any, tokenizer: Any, count: int, length: int) -> Tensor:
    """Each window starts from a random token, for variety, and goes on from the model's whole distribution."""
    config, start = model.config.get_text_config(), torch.tensor(window_start(tokenizer), dtype=torch.long)
    # With no end token, a window runs into the next document.
    model.generation_config = GenerationConfig(do_sample=True, top_k=0, max_length=length, pad_token_id=0)
    prompts = torch.cat([start.expand(count, -1), torch.randint(min(len(tokenizer), config.vocab_size), (count, 1))], 1)
    if prompts.shape[1] >= length:
        return prompts
    parts = prompts.to(model.device).split(_rows(config, length, model.dtype))
    written = (model.generate(part, attention_mask=torch.ones_like(part)).cpu() for part in parts)
    return torch.cat(list(tqdm(written, desc="Writing calibration text", total=len(parts), unit="batch")))


def _rows(config: Any, length: int, dtype: torch.dtype) -> int:
    heads = getattr(config, "num_attention_heads", 1)
    width = config.hidden_size * (getattr(config, "num_key_value_heads", None) or heads) // heads
    return int(max(1, min(MOST_ROWS, CACHE_BYTES // (2 * config.num_hidden_layers * width * length * dtype.itemsize))))
