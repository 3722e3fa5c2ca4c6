"""lm-eval's `qlinear` model type: its `hf` one, loading through `qlinear.from_pretrained`.

Every private name of lm-eval that qlinear uses is in this file.
"""

from pathlib import Path
from typing import Any

import torch
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks._yaml_loader import load_yaml

from qlinear.acceleration.model import accelerate
from qlinear.checkpoints.read import HUB_KEYWORDS, open_checkpoint
from qlinear.hf.config import model_config
from qlinear.hf.load import from_pretrained

PLACEMENT = ("parallelize", "gpus", "max_memory_per_gpu", "max_cpu_memory", "offload_folder")
UNSUPPORTED = ("autogptq", "delta", "gguf_file", "gptqmodel", "peft", "quantization_config", "tp_plan")


class QlinearLM(HFLM):  # type: ignore[misc]
    """Takes `hf`'s arguments, `scheme` with its options, and `accelerate`."""

    def __init__(self, *arguments: Any, device: str | None = None, **keywords: Any) -> None:
        self._hub = {key: keywords[key] for key in HUB_KEYWORDS if keywords.get(key) is not None}
        self._hub |= {"revision": str(self._hub["revision"])} if "revision" in self._hub else {}  # parsed as a number
        super().__init__(*arguments, device=device or ("cuda" if torch.cuda.is_available() else "cpu"), **keywords)

    def _get_config(self, pretrained: str, *, trust_remote_code: bool = False, **_: Any) -> None:
        self.checkpoint = open_checkpoint(pretrained, **self._hub)
        self._config = model_config(self.checkpoint, trust_remote_code)[0]

    def _create_model(self, pretrained: str, **keywords: Any) -> None:
        if refused := [key for key in UNSUPPORTED if keywords.pop(key, None)]:
            raise ValueError(f"the qlinear model type does not take {refused[0]}")
        accelerated = keywords.pop("accelerate", False)
        placement = {key: keywords.pop(key) for key in PLACEMENT if key in keywords}
        keywords = self._get_accelerate_args(device_map=keywords.get("device_map"), **placement) | keywords
        self._model = from_pretrained(pretrained, **keywords)
        if accelerated:
            accelerate(self._model)


def task_definition(path: Path) -> dict[str, Any]:
    """With its includes and functions resolved."""
    return load_yaml(path, resolve_func=True)  # type: ignore[no-any-return]
