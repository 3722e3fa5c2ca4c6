"""A reader needs no file."""

import pytest
import torch

from qlinear.checkpoints.registry import reader_for
from qlinear.formats.base import CPU, StoredModule
from qlinear.formats.settings import CheckpointError, Settings
from qlinear.formats.tensors import DTYPE_NAMES, Entry, TensorSource
from tiny_checkpoints import Codes, as_awq, as_gptq, as_packed_ct, ct_config, gptq_config


class InMemory(TensorSource):
    def __init__(self, tensors):
        self.tensors = tensors
        self.entries = {name: Entry(DTYPE_NAMES[one.dtype], tuple(one.shape)) for name, one in tensors.items()}

    def read(self, name):
        return self.tensors[name]

    def error(self, name, cause):
        return CheckpointError(f"memory: {name} {cause}")


@pytest.mark.parametrize(
    ("config", "encode"),
    [(gptq_config(), as_gptq), (ct_config(), as_packed_ct), ({"quant_method": "awq", "group_size": 64}, as_awq)],
)
def test_a_layer_is_read_from_tensors_in_memory(config, encode):
    codes, reader = Codes.random(48, 192), reader_for(Settings(config, "memory: "))
    source = InMemory({f"layer.{suffix}": tensor.contiguous() for suffix, tensor in encode(codes).items()})
    layer = reader.prepare(StoredModule(source, "layer", "layer", ("Linear",), 48, 192)).read(CPU)
    assert torch.equal(layer.weight.dequantize(), codes.weight.float())
    with pytest.raises(CheckpointError, match=r"memory: layer\..* a \[64, 192\] layer"):
        reader.prepare(StoredModule(source, "layer", "layer", ("Linear",), 64, 192))
