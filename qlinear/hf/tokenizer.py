"""Loads a checkpoint's tokenizer, with the chat template that the model is used with."""

from typing import Any

import transformers

from qlinear.checkpoints.read import fetcher
from qlinear.formats.settings import CheckpointError, read_json
from qlinear.hf.config import briefly

PROCESSOR_TEMPLATES = ("chat_template.json", "processor_config.json")  # which a tokenizer does not read


def load_tokenizer(name: str, config: Any = None, trust_remote_code: bool = False, **hub: Any) -> Any:
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            name, config=config, trust_remote_code=trust_remote_code, **hub
        )
    except Exception as error:  # each kind of tokenizer fails in its own way
        raise CheckpointError(f"{name} has no tokenizer that loads: {briefly(error)}") from error
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # without its files, transformers may build an empty one
        raise CheckpointError(f"{name} has no tokenizer")
    for path in filter(None, map(fetcher(name, hub), () if tokenizer.chat_template else PROCESSOR_TEMPLATES)):
        tokenizer.chat_template = tokenizer.chat_template or read_json(path).values.get("chat_template")
    return tokenizer
