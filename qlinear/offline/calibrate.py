"""Sends calibration tokens through a checkpoint with only one decoder block in memory."""

import copy
import ctypes
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from typing import Any

import torch
from accelerate import init_empty_weights
from accelerate.utils import set_module_tensor_to_device
from torch import Tensor, nn

from qlinear import private_names
from qlinear.models.anatomy import block_lists
from qlinear.offline.block import Batch, HandedOn, Result, Stream, Target, calibrate_block, run_block
from qlinear.offline.kv_scales import watching_attention
from qlinear.offline.source import FloatSource

BATCH_TOKENS = 2048

Call = tuple[tuple[Any, ...], dict[str, Any]]  # what a block is given beside the hidden states


class _CapturedError(Exception):
    """Stops the model once its last block has been called."""


def decoder_blocks(model: Any) -> str | None:
    """The name of a decoder-only model's list of blocks."""
    return None if model.config.is_encoder_decoder else next(iter(block_lists(model)), None)


def calibrated_layers(
    blueprint: Any,
    source: FloatSource,
    targets: Mapping[str, Target],
    windows: Tensor,
    device: torch.device,
    kv_scales: dict[str, Tensor] | None,
) -> Iterator[tuple[str, Result]]:
    """The targets that lie in the decoder's blocks. Everything is computed in float32. It fills any `kv_scales`."""
    with init_empty_weights(include_buffers=False):  # tables such as the rotary one exist only as computed
        model = private_names.model_from_config(type(blueprint), copy.deepcopy(blueprint.config), dtype=torch.float32)
    source.unstack(model.eval())
    prefix = decoder_blocks(model)
    blocks = model.get_submodule(prefix)
    parts = windows.to(device).split(max(1, BATCH_TOKENS // windows.shape[1]))
    starts, calls = _capture(model, blocks, source, parts)
    streams = [(Stream(hidden), Stream(hidden.clone())) for hidden in starts]

    for index, block in enumerate(blocks):
        within = f"{prefix}.{index}."
        own = {name.removeprefix(within): target for name, target in targets.items() if name.startswith(within)}
        for name, module in block.named_modules(prefix=within[:-1]):
            _load(module, name, source, device)
        batches = [Batch(*both, *made[index]) for both, made in zip(streams, calls, strict=True)]
        if kv_scales is not None:
            with watching_attention(block, within[:-1], kv_scales):
                for batch in batches:
                    run_block(block, batch.exact, batch)
        for name, result in calibrate_block(block, own, batches):
            yield within + name, result
            _return_free_memory()
        block.to("meta")


def _return_free_memory() -> None:
    """glibc keeps the holes that scratch tensors leave, and the process would grow with every block."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _capture(
    model: Any, blocks: Any, source: FloatSource, parts: tuple[Tensor, ...]
) -> tuple[list[Tensor], list[list[Call]]]:
    """For each batch, the first block's input and every block's other arguments, such as its own kind of mask."""
    inside, device = set(blocks.modules()), parts[0].device
    outside = {module: name for name, module in model.named_modules() if module not in inside}
    seen: list[tuple[Tensor, Call]] = []
    extras: tuple[Any, ...] = ()  # of a block's result

    def record(hidden_states: Tensor, *arguments: Any, **keywords: Any) -> Any:
        seen.append((hidden_states, (arguments, keywords)))
        if len(seen) == len(blocks) or hidden_states is not seen[0][0]:
            raise _CapturedError
        return (hidden_states, *extras) if extras else hidden_states

    def passes_through(tokens: Tensor) -> bool:
        seen.clear()
        with suppress(_CapturedError):
            model(input_ids=tokens, use_cache=False)
        return len(seen) == len(blocks) and seen[-1][0] is seen[0][0]

    starts, calls = [], []
    with ExitStack() as stack:
        for module in outside:  # only those that run get loaded, which leaves out the head
            stack.enter_context(
                module.register_forward_pre_hook(lambda one, _: _load(one, outside[one], source, device))
            )
        for block in blocks:
            block.forward = record
            stack.callback(delattr, block, "forward")
        # A result of the wrong form raises one of these. The last try shows any other cause.
        for extras in ((HandedOn(),), (None,), ()):
            with suppress(ValueError, TypeError, AttributeError):
                if extras and passes_through(parts[0][:1, :2]):
                    break
        for tokens in parts:
            if not passes_through(tokens):
                raise ValueError(f"{type(model).__name__} computes between its blocks, so it cannot be calibrated")
            starts.append(seen[0][0].clone())
            calls.append([call for _, call in seen])
    for module in outside:
        module._apply(lambda tensor: tensor.to("meta"), recurse=False)
    return starts, calls


def _load(module: nn.Module, name: str, source: FloatSource, device: torch.device) -> None:
    """The module's own tensors, unless it has them already."""
    tensors = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
    for key, tensor in tensors:
        if not getattr(tensor, "is_loaded", False):
            computed = key in module._non_persistent_buffers_set
            value = tensor if computed else source.read(f"{name}.{key}".lstrip("."))
            set_module_tensor_to_device(module, key, device, value, clear_cache=False)
            getattr(module, key).is_loaded = True
