"""Sends calibration tokens through a checkpoint with only one block in memory."""

import copy
import ctypes
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from accelerate import init_empty_weights
from accelerate.utils import set_module_tensor_to_device
from torch import Tensor, nn

from qlinear import private_names
from qlinear.models.anatomy import block_lists
from qlinear.notices import Notices
from qlinear.offline.block import Result, Target, calibrate_block, imitate
from qlinear.offline.capture import starting_streams
from qlinear.offline.kv_scales import watching_attention
from qlinear.offline.progress import Progress
from qlinear.offline.source import FloatSource
from qlinear.offline.streams import Batch

BATCH_TOKENS = 2048
GPU_BATCH_TOKENS, GPU_BATCH_ELEMENTS = 16384, 1 << 24  # at most; smaller batches leave a GPU waiting for Python


class Effort(NamedTuple):
    samples: int
    uses_gradients: bool


EFFORTS = {"fast": Effort(32, False), "default": Effort(128, False), "best": Effort(512, True)}


def calibrated_lists(model: Any) -> list[str]:
    """The names of the lists of blocks that text passes through, in that order. Empty if the model takes no text."""
    lists = block_lists(model)
    if not model.config.is_encoder_decoder:
        return lists[:1]
    parts = (set(part.modules()) for part in (model.get_encoder(), model.get_decoder()))
    found = [next((name for name in lists if model.get_submodule(name) in part), "") for part in parts]
    return found if all(found) and model.can_generate() and model.main_input_name == "input_ids" else []


@dataclass
class Calibrator:
    source: FloatSource
    windows: Tensor
    effort: Effort
    device: torch.device
    progress: Progress
    notices: Notices
    kv_scales: dict[str, Tensor] | None  # if given, it is filled

    def layers(self, blueprint: Any, targets: Mapping[str, Target]) -> Iterator[tuple[str, Result]]:
        """The targets that lie in the blocks. Everything is computed in float32."""
        with init_empty_weights(include_buffers=False):  # tables such as the rotary one exist only as computed
            model = private_names.model_from_config(
                type(blueprint), copy.deepcopy(blueprint.config), dtype=torch.float32
            )
        self.source.unstack(model.eval())
        lists = {prefix: model.get_submodule(prefix) for prefix in calibrated_lists(model)}
        inside = {module for blocks in lists.values() for module in blocks.modules()}
        outside = {module: name for name, module in model.named_modules() if module not in inside}
        parts = self.windows.to(self.device).split(max(1, self._batch_tokens(model) // self.windows.shape[1]))
        encoder, batches = nn.ModuleList(), list[Batch]()
        for prefix, blocks in lists.items():
            # Each stream gets arguments of its own, since blocks may leave things in them, as Gemma 4's do with keys.
            with self._loading(outside):
                exact = starting_streams(model, blocks, parts, encoder, [batch.exact for batch in batches])
                actual = starting_streams(model, blocks, parts, encoder, [batch.actual for batch in batches])
            encoder, batches = blocks, list(map(Batch, exact, actual))
            for index, block in enumerate(blocks):
                within = f"{prefix}.{index}."
                own = {name.removeprefix(within): one for name, one in targets.items() if name.startswith(within)}
                yield from ((within + name, result) for name, result in self._block(block, within[:-1], own, batches))

    def _block(
        self, block: nn.Module, prefix: str, targets: Mapping[str, Target], batches: Sequence[Batch]
    ) -> Iterator[tuple[str, Result]]:
        for name, module in block.named_modules(prefix=prefix):
            self._load(module, name)
        if self.kv_scales is not None:
            with watching_attention(block, prefix, self.kv_scales):
                for batch in batches:
                    batch.exact.through(block)
        twin = copy.deepcopy(block.requires_grad_(False))
        if results := self.progress.load_block(prefix, targets, self.device):
            for name, result in results.items():
                imitate(twin.get_submodule(name), result.layer)
        else:
            for name, result in calibrate_block(
                block, twin, targets, batches, self.effort.uses_gradients, self.notices
            ):
                results[name] = result
                _return_free_memory()
            self.progress.save_block(prefix, results)
        yield from results.items()
        for batch in batches:
            batch.exact.advance(block, batches[0].exact)
            batch.actual.advance(twin, batches[0].exact)
        block.to("meta")

    def _batch_tokens(self, model: Any) -> int:
        width = model.get_input_embeddings().weight.shape[-1]
        return BATCH_TOKENS if self.device.type == "cpu" else min(GPU_BATCH_TOKENS, GPU_BATCH_ELEMENTS // width)

    @contextmanager
    def _loading(self, modules: Mapping[nn.Module, str]) -> Iterator[None]:
        """Only those that run get loaded, which leaves out the head."""
        with ExitStack() as hooks:
            for module in modules:
                hooks.enter_context(module.register_forward_pre_hook(lambda one, _: self._load(one, modules[one])))
            yield
        for module in modules:
            for key, _ in list(module.named_parameters(recurse=False)):
                set_module_tensor_to_device(module, key, "meta", clear_cache=False)

    def _load(self, module: nn.Module, name: str) -> None:
        """The module's own tensors, unless it has them already."""
        tensors = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        for key, tensor in tensors:
            if tensor.is_meta or not getattr(tensor, "is_loaded", False):
                computed = key in module._non_persistent_buffers_set
                value = tensor if computed else self.source.read(f"{name}.{key}".lstrip("."))
                set_module_tensor_to_device(module, key, self.device, value, clear_cache=False)
                getattr(module, key).is_loaded = True


def _return_free_memory() -> None:
    """glibc keeps the holes that scratch tensors leave, and the process would grow with every block."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
