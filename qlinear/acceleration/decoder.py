"""The forward pass that Llama, Mistral, Qwen2 and Qwen3 have in common, on a model's own modules."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from qlinear.acceleration import glue, merging
from qlinear.notices import Notices

# (block, its q/k/v outputs, cos, sin) -> the attended values, [tokens, heads * head size]
Attend = Callable[["Block", Tensor, Tensor, Tensor], Tensor]


class Block:
    def __init__(self, index: int, layer: Any, next_norm: nn.Module, notices: Notices) -> None:
        def merged(parent: nn.Module, *names: str) -> nn.Module:
            layers = [parent.get_submodule(name) for name in names]
            if cause := merging.obstacle(layers):
                notices.add(f"{', '.join(names)} stay separate launches, since {cause}", f"layer {index}")
                return merging.SideBySide(layers)
            return merging.merge(layers)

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
        hidden, normed = glue.add_and_norm(hidden, torch.zeros_like(hidden), self.first_norm)
        with torch._dynamo.config.patch(recompile_limit=64):  # every model of the process shares the glue
            for block in self.blocks:
                hidden, normed = block(hidden, normed, cos, sin, attend)
        return self.head(normed.view_as(embeddings)[:, -keep:])  # type: ignore[no-any-return]

    def prefill(self, embeddings: Tensor, positions: Tensor, mask: Tensor | None, cache: Any, keep: int) -> Tensor:
        """Any number of new tokens, which `cache` takes in as it always does."""
        (batch, length), past = positions.shape, cache.get_seq_length()
        allowed = None
        if past or not (mask is None or mask.all()):
            slots = torch.arange(past + length, device=embeddings.device)
            allowed = slots <= slots[past:, None]
            if mask is not None:  # padding attends to itself, or its row would be NaN
                allowed = allowed & (mask.bool()[:, None, None] | (slots == slots[past:, None]))

        def attend(block: Block, qkv: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
            parts = glue.heads(qkv, cos, sin, block.attention)
            queries, keys, values = (part.unflatten(0, (batch, length)).transpose(1, 2) for part in parts)
            keys, values = cache.update(keys, values, block.index)
            if allowed is not None:  # the fused kernels take a mask or shared heads, but not both
                repeats = queries.shape[1] // keys.shape[1]
                keys, values = keys.repeat_interleave(repeats, dim=1), values.repeat_interleave(repeats, dim=1)
            causal = allowed is None
            attended = scaled_dot_product_attention(
                queries, keys, values, allowed, is_causal=causal, scale=block.attention.scaling, enable_gqa=causal
            )
            return attended.transpose(1, 2).reshape(batch * length, -1)

        return self.logits(embeddings, positions, attend, keep)
