"""The forward pass that Llama, Mistral, Qwen2 and Qwen3 have in common, on a model's own modules."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.backends.cuda import SDPAParams, can_use_cudnn_attention
from torch.nn.attention import SDPBackend, sdpa_kernel

from qlinear.acceleration import glue
from qlinear.layers.merged import SideBySide, merge, obstacle
from qlinear.notices import Notices

# (block, its q/k/v outputs, cos, sin) -> the attended values, [tokens, heads * head size]
Attend = Callable[["Block", Tensor, Tensor, Tensor], Tensor]


class Block:
    def __init__(self, index: int, layer: Any, next_norm: nn.Module, notices: Notices) -> None:
        def merged(parent: nn.Module, *names: str) -> nn.Module:
            layers = [parent.get_submodule(name) for name in names]
            if cause := obstacle(layers):
                notices.add(f"{', '.join(names)} stay separate launches, since {cause}", f"layer {index}")
                return SideBySide(layers)
            return merge(layers)

        self.index, self.layer, self.next_norm = index, layer, next_norm
        self.attention = layer.self_attn
        self.qkv = merged(layer.self_attn, "q_proj", "k_proj", "v_proj")
        self.gate_and_up = merged(layer.mlp, "gate_proj", "up_proj")

    def __call__(
        self, hidden: Tensor, normed: Tensor, cos: Tensor, sin: Tensor, attend: Attend
    ) -> tuple[Tensor, Tensor]:
        """The residual stream travels with its norm, so that each sum fuses with the norm after it."""
        mlp = self.layer.mlp
        attended = attend(self, self.qkv(normed), cos, sin)
        hidden, normed = glue.add_and_norm(hidden, self.attention.o_proj(attended), self.layer.post_attention_layernorm)
        return glue.add_and_norm(hidden, mlp.down_proj(glue.gate(self.gate_and_up(normed), mlp.act_fn)), self.next_norm)


class Decoder:
    """Building one merges the model's projections."""

    def __init__(self, model: Any, notices: Notices) -> None:
        self.body, self.head = model.model, model.lm_head
        layers = self.body.layers[: model.config.num_hidden_layers]
        self.first_norm, *norms = *(layer.input_layernorm for layer in layers), self.body.norm
        self.blocks = [Block(index, layer, norms[index], notices) for index, layer in enumerate(layers)]

    def logits(self, embeddings: Tensor, positions: Tensor, attend: Attend, keep: int = 0) -> Tensor:
        """For the last `keep` of the [batch, length] positions, or all of them."""
        cos, sin = (part.flatten(0, 1) for part in self.body.rotary_emb(embeddings, positions))
        hidden = embeddings.flatten(0, 1).clone()
        with torch._dynamo.config.patch(recompile_limit=64):  # every model of the process shares the glue
            hidden, normed = glue.add_and_norm(hidden, torch.zeros_like(hidden), self.first_norm)
            for block in self.blocks:
                hidden, normed = block(hidden, normed, cos, sin, attend)
        return self.head(normed.view_as(embeddings)[:, -keep:])  # type: ignore[no-any-return]

    def attention_bias(self, slots: Tensor, span: int, is_real: Tensor | None) -> Tensor:
        """For new tokens at `slots`, [batch, 1, new, span]."""
        others = torch.arange(span, device=slots.device)
        allowed = (others <= slots[:, None])[None, None]
        if is_real is not None:
            allowed = allowed & is_real.bool()[:, None, None]
            # Padding with no real token before it attends to itself, or its row would be NaN.
            allowed = allowed.where(allowed.any(-1, keepdim=True), others == slots[:, None])
        return self.first_norm.weight.new_zeros(allowed.shape).masked_fill_(~allowed, -torch.inf)  # type: ignore[no-any-return]

    def prefill(self, embeddings: Tensor, positions: Tensor, mask: Tensor | None, cache: Any, keep: int) -> Tensor:
        """Any number of new tokens, without a graph. `cache` takes them in as it always does."""
        (batch, count), past = positions.shape, cache.get_seq_length()
        bias = None
        if past or not (mask is None or mask.all()):
            bias = self.attention_bias(torch.arange(past, past + count, device=embeddings.device), past + count, mask)

        def attend(block: Block, qkv: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
            queries, *new = glue.heads(qkv, cos, sin, block.attention)
            keys, values = cache.update(*(glue.by_head(part, batch) for part in new), block.index)
            return attention(queries, keys, values, bias, block.attention.scaling)

        return self.logits(embeddings, positions, attend, keep)


def attention(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None, scale: float) -> Tensor:
    """From [tokens, heads, head size] to [tokens, heads * head size]. Without a bias, it is causal."""
    queries = glue.by_head(queries, len(keys))
    backends: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
    if bias is not None:  # only cuDNN takes one together with shared heads; it also spreads a long row over the GPU
        dropout, is_causal, shares_heads = 0.0, False, True  # SDPAParams takes no keywords
        parameters = SDPAParams(queries, keys, values, bias, dropout, is_causal, shares_heads)
        if keys.is_cuda and can_use_cudnn_attention(parameters):
            backends = sdpa_kernel(SDPBackend.CUDNN_ATTENTION)
        else:
            keys, values = (part.repeat_interleave(queries.shape[1] // keys.shape[1], dim=1) for part in (keys, values))
    options: dict[str, Any] = {"is_causal": bias is None, "enable_gqa": keys.shape[1] != queries.shape[1]}
    with backends:
        attended = nn.functional.scaled_dot_product_attention(queries, keys, values, bias, scale=scale, **options)
    return attended.transpose(1, 2).flatten(2).flatten(0, 1)
