"""A checkpoint beside an empty model of its class: all that it takes to inspect or convert it."""

import copy
from typing import Any, NamedTuple

from qlinear.checkpoints.read import Checkpoint, open_checkpoint, safetensors_of
from qlinear.hf.config import empty_model, model_config
from qlinear.hf.match import Match, match_tensors


class Survey(NamedTuple):
    checkpoint: Checkpoint
    model: Any  # on the meta device
    match: Match


def survey(name: str, revision: str | None = None, trust_remote_code: bool = False) -> Survey:
    checkpoint = open_checkpoint(name, **{} if revision is None else {"revision": revision})
    return survey_of(checkpoint, model_config(checkpoint, trust_remote_code)[0], trust_remote_code)


def survey_of(
    checkpoint: Checkpoint, config: Any, trusted: bool, model_class: Any = None, key_mapping: Any = None
) -> Survey:
    def matched(kind: Any) -> Survey:
        model = empty_model(checkpoint, copy.deepcopy(config), trusted, kind)
        files, takes_a_part = safetensors_of(checkpoint), model_class is not None
        return Survey(checkpoint, model, match_tensors(model, files, checkpoint.reader, key_mapping, takes_a_part))

    found = matched(model_class)
    if model_class is None and found.match.problems and _lacks_its_head(found):
        return min(found, matched(type(found.model.base_model)), key=lambda one: len(one.match.problems))
    return found


def _lacks_its_head(found: Survey) -> bool:
    """As an embedding model does, which was saved from the base model of the class that its config still names."""
    checkpoint, model, match = found
    prefix = f"{model.base_model_prefix}."
    if model.base_model is model or not all(name.startswith(prefix) for name in match.found):
        return False
    return bool(checkpoint.fetch("modules.json")) or not any(name.startswith(prefix) for name in match.files.entries)
