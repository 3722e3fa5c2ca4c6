"""Runs a model without its blocks, to learn what it would give them."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

from torch import Tensor, nn

from qlinear.offline.streams import Call, HandedOn, Stream

# What a block may have to return beside the hidden states. The wrong form raises an error.
FORMS = ((HandedOn(0),), (None,), (HandedOn(0), HandedOn(1)), ())


class _CapturedError(Exception):
    """Stops the model once its last block has been called."""


def starting_streams(
    model: Any, blocks: Any, parts: Sequence[Tensor], encoder: Any, encoded: Sequence[Stream]
) -> list[Stream]:
    """For each part of the tokens, the first block's input and every block's other arguments, such as its kind of mask.

    For a decoder, `encoded` holds what came out of the `encoder`'s blocks.
    """
    seen: list[tuple[Tensor, Call]] = []
    further: tuple[Any, ...] = ()

    def is_untouched(hidden: Any) -> bool:
        return isinstance(hidden, Tensor) and hidden.is_set_to(seen[0][0])  # a view of all of it will do

    def record(hidden_states: Tensor, *arguments: Any, **keywords: Any) -> Any:
        seen.append((hidden_states, (arguments, keywords)))
        if len(seen) == len(blocks) or not is_untouched(hidden_states):
            raise _CapturedError
        return (hidden_states, *further) if further else hidden_states

    def passes_through(index: int) -> bool:
        seen.clear()
        # The decoder repeats the encoder's text, which gives its cross-attention something to find.
        labels = {"labels": parts[index]} if model.config.is_encoder_decoder else {}
        with _replaced(encoder, lambda *_, **__: encoded[index].result), suppress(_CapturedError):
            model(input_ids=parts[index], use_cache=False, **labels)
        return len(seen) == len(blocks) and is_untouched(seen[-1][0])

    streams = []
    with _replaced(blocks, record):
        for further in FORMS:  # the last is not tried here, so that any other cause of an error shows
            with suppress(ValueError, TypeError, AttributeError, IndexError):
                if further and passes_through(0):
                    break
        for index in range(len(parts)):
            if not passes_through(index):
                raise ValueError(f"{type(model).__name__} computes between its blocks, so it cannot be calibrated")
            streams.append(Stream(seen[0][0].clone(), [call for _, call in seen]))
    return streams


def _replaced(blocks: Sequence[nn.Module], forward: Callable[..., Any]) -> ExitStack:
    stack = ExitStack()
    for block in blocks:
        block.forward = forward
        stack.callback(delattr, block, "forward")
    return stack
