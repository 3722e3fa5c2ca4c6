"""Says in vLLM's log which kernels run, once for all the layers that are alike."""

import logging
import re
from collections.abc import Callable

from qlinear.notices import Notices, some_of

TOKENS = (1, 32, 2048)

_logger = logging.getLogger("vllm.qlinear")  # only a child of vLLM's logger gets its handlers
said: set[str] = set()


def kernels(layer: str, description: str, kernel_for: Callable[[int], str]) -> None:
    choices = ", ".join(f"{kernel_for(tokens)} at M = {tokens}" for tokens in TOKENS)
    pattern = re.sub(r"\.\d+\b", ".*", layer)
    _say(logging.INFO, f"{pattern} ({description}) runs on {choices}")


def warn(notices: Notices) -> None:
    for message, names in notices.items():
        _say(logging.WARNING, message, some_of([*dict.fromkeys(names)]))


def _say(level: int, message: str, examples: str = "") -> None:
    if message not in said:
        said.add(message)
        _logger.log(level, "qlinear: %s%s", message, examples)
