"""A checkpoint beside an empty model of its class: all that it takes to inspect or convert it."""

from typing import Any, NamedTuple

from qlinear.integrations.blueprint import empty_model, model_config
from qlinear.integrations.checkpoint import Checkpoint, open_checkpoint, safetensors_of
from qlinear.integrations.matching import Match, match_tensors


class Survey(NamedTuple):
    checkpoint: Checkpoint
    model: Any  # on the meta device
    match: Match


def survey(name: str, revision: str | None = None, trust_remote_code: bool = False) -> Survey:
    hub = {} if revision is None else {"revision": revision}
    checkpoint = open_checkpoint(name, **hub)
    model = empty_model(checkpoint, model_config(checkpoint, trust_remote_code, **hub)[0], trust_remote_code)
    return Survey(checkpoint, model, match_tensors(model, safetensors_of(checkpoint), checkpoint.reader))
