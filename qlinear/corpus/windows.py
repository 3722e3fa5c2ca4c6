"""Calibration text, from a file, a data set or strings, as windows of tokens."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from qlinear.corpus.chats import Chat
from qlinear.corpus.fields import joined
from qlinear.corpus.records import UnknownShape, record_parts
from qlinear.corpus.sampling import spread_passages
from qlinear.corpus.sources import Chunk, read_records
from qlinear.corpus.templating import plain_texts, templated
from qlinear.notices import Notices
from qlinear.textfiles import refuse_pointer, within_depth

Calibration = str | os.PathLike[str] | Iterable[str | dict[str, Any] | list[dict[str, Any]]]

LEAST_TOKENS = 32
MAX_SHARE = 0.9  # of the windows, for one token
# Enough for a window even where tokens are very long. Usually it holds several, so that few have a seam.
PASSAGE_CHARACTERS, LEAST_PASSAGE = 16, 4096  # for each token of a window; and in all


def window_start(tokenizer: Any) -> list[int]:
    """The BOS token, if the model expects it."""
    bos = tokenizer.bos_token_id
    return [bos] if bos is not None and tokenizer("a").input_ids[:1] == [bos] else []


def _window_end(tokenizer: Any) -> list[int]:
    """The EOS token, if the model expects it after every text, as encoders do. Attention rests on it."""
    eos = tokenizer.eos_token_id
    return [eos] if eos is not None and tokenizer("a").input_ids[1:][-1:] == [eos] else []


def calibration_windows(source: Calibration, tokenizer: Any, count: int, length: int, notices: Notices) -> Tensor:
    """`count` windows from all over the text, as [count, length], or as many as there are."""
    start, end, tokens = window_start(tokenizer), _window_end(tokenizer), list[int]()
    if isinstance(source, str | os.PathLike):
        name, records = os.fspath(source), read_records(os.fspath(source), notices)
    else:
        name, records = "the given text", ((f"calibration[{index}]", one) for index, one in enumerate(source))
    size = max(PASSAGE_CHARACTERS * length, LEAST_PASSAGE)
    for passage in spread_passages(_texts(records, tokenizer, name, notices), count, size, name, notices):
        for encoded in tokenizer(passage, add_special_tokens=False, verbose=False).input_ids:
            tokens += encoded[1:] if not tokens and start == encoded[:1] else encoded
    _check_variety(tokens, tokenizer, name)
    if len(tokens) < min(LEAST_TOKENS, step := max(1, length - len(start) - len(end))):
        raise ValueError(f"{name} has {len(tokens)} tokens, too few to calibrate on; {count * length} were asked for")
    step = min(step, len(tokens))
    taken = min(count, available := len(tokens) // step)
    places = (index * available // taken * step for index in range(taken))
    windows = [start + tokens[at : at + step] + end for at in places]
    if len(windows) * len(windows[0]) < count * length:
        used = f"{len(windows)} x {len(windows[0])}"
        notices.add(f"too little calibration text: {used} tokens, not {count} x {length}. Add more to", name)
    return torch.tensor(windows)


def _check_variety(tokens: list[int], tokenizer: Any, name: str) -> None:
    """GPTQ would fit the weights to that one input, at the cost of all others."""
    remedy = "Calibrate on text like that which the model will see"
    if not (words := tokenizer.decode(tokens).split()):
        raise ValueError(f"{name} is blank, as far as calibration reads it. {remedy}")
    if len(tokens) < LEAST_TOKENS:
        return
    token, times = Counter(tokens).most_common(1)[0]
    if times > MAX_SHARE * len(tokens):
        found = f"{tokenizer.decode([token])!r:.40} is {times} of the {len(tokens)} tokens sampled"
        raise ValueError(f"{name} is one repeated token: {found}. {remedy}")
    # A word or a character can take several tokens, and the last one may be cut short.
    for units in (words[:-1], "".join(words).rstrip("\ufffd")):
        if len(units) > 2 and len(set(units)) == 1:
            raise ValueError(f"{name} is one repeated token or word, {units[0]!r:.40}. {remedy}")


def _texts(records: Iterable[tuple[str, Any]], tokenizer: Any, name: str, notices: Notices) -> Iterator[str]:
    def left_out(field: str) -> None:
        notices[f'"{field}" is left out as a label where it has only a word or two'] = [name]

    for place, record in records:
        if isinstance(record, Chunk):
            text = record.text
        else:
            try:
                parts = record_parts(within_depth(lambda: record), left_out)  # noqa: B023
                text = "".join(_as_text(part, tokenizer, name, notices) for part in parts)
            except UnknownShape as error:
                raise ValueError(f"{place} {error}") from None
            except ValueError as error:
                raise ValueError(f"{place}: {error}") from error
        refuse_pointer(text, place)
        if half := re.search("[\ud800-\udfff]", text):  # JSON can spell one, and tokenizers crash on it
            raise ValueError(f"{place} has {half[0]!r}, which is half of a character; remove it")
        yield text


def _as_text(part: str | Chat, tokenizer: Any, name: str, notices: Notices) -> str:
    if isinstance(part, str):
        return part.rstrip("\n") + "\n\n" if part.strip() else ""
    if not any(text.strip() for text in plain_texts(part)):  # a template would hide that it is blank
        return ""
    if not tokenizer.chat_template:
        notices["the model has no chat template, so the messages are joined as plain text"] = [name]
        return _as_text(joined(plain_texts(part)), tokenizer, name, notices)
    text, ignored = templated(part, tokenizer)
    for kind in ignored:
        notices[f"the model's chat template ignores {kind}, so they follow the chat as plain text"] = [name]
    return text + _as_text(joined(one for texts in ignored.values() for one in texts), tokenizer, name, notices)
