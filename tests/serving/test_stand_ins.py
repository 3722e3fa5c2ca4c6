"""Stand-ins through loaders of the kinds that vLLM's models have, and the float view of a checkpoint. Needs no vLLM."""

import copy

import pytest
import torch
from safetensors.torch import load_file

import qlinear
from architectures import tiny_model
from qlinear import QuantLinear
from qlinear.hf.survey import survey
from qlinear.kernels.layout import unpack
from qlinear.kernels.packed import PackedLayer
from qlinear.notices import Notices
from qlinear.plugins.vllm.float_view import StandInView
from qlinear.plugins.vllm.parts import as_module
from qlinear.plugins.vllm.sheets import Sheet
from qlinear.plugins.vllm.stand_ins import Ledger, StandIn
from serving.cases import make
from tiny_checkpoints import Folder, as_gptq, distance, gptq_config

GATE, UP = "model.layers.0.mlp.gate_proj", "model.layers.0.mlp.up_proj"  # 192 x 128


def view_of(folder):
    ledger = Ledger(torch.float32, None, Notices())
    return dict(StandInView(survey(str(folder)), ledger).tensors(with_kv_scales=False)), ledger


@pytest.fixture
def weights(tmp_path):
    """Two stand-ins, their floats, and their ledger."""
    folder = Folder.quantized(tmp_path, gptq_config(sym=False), as_gptq, zeros=True)
    tensors, ledger = view_of(folder.path)
    return (
        [tensors[f"{name}.weight"] for name in (GATE, UP)],
        [folder.codes[name].weight for name in (GATE, UP)],
        ledger,
    )


def contents(sheet):
    parts = sheet.parts(slice(None))
    return torch.cat([part if isinstance(part, torch.Tensor) else unpack(part.packed).dequantize() for part in parts])


def fuse(weight, gate, up):
    weight.data.narrow(0, 0, 96).copy_(gate.narrow(0, 96, 96))
    weight.data[96:] = up.chunk(2)[1]


LOADERS = {
    "fused shards": ((192, 128), fuse),
    "columns": ((192, 64), lambda weight, gate, _: weight.copy_(gate[:, 64:].contiguous().to(weight.dtype))),
    "heads": (
        (192, 128),
        lambda weight, gate, _: weight.copy_(gate.view(2, 3, 32, -1).transpose(0, 1).reshape(192, -1)),
    ),
    "repeated": ((384, 128), lambda weight, gate, _: weight.copy_(torch.cat([gate, gate]))),
    "picked": ((3, 128), lambda weight, _, up: weight.copy_(up.T[:, torch.tensor([7, 2, 2])].T)),
    "padded": ((200, 128), lambda weight, gate, _: (weight[:192].data.copy_(gate), weight[192:].data.fill_(0))),
    "beside floats": ((200, 128), lambda weight, _, up: (weight[8:].copy_(up), weight[:8].fill_(2).mul_(3))),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", LOADERS)
def test_a_sheet_ends_up_as_a_float_parameter_would(weights, name, mode):
    (shape, load), (stand_ins, floats, ledger) = LOADERS[name], weights
    load(expected := torch.zeros(shape), *floats)
    with mode():
        sheet = Sheet("layer", shape, torch.float32)
        load(sheet.parameter(), *(StandIn(ledger, one.rows.clone(), one.columns.clone()) for one in stand_ins))
    assert torch.equal(contents(sheet), expected) and sheet.is_quantized and not ledger.notices
    assert not sheet.unwritten.any()


@pytest.mark.parametrize("change", [lambda one: one * 2, lambda one: one.flip(1), lambda one: one[:128].T])
def test_whatever_else_a_loader_does_gives_floats_and_says_so(weights, change):
    (gate, _), (floats, _), ledger = weights
    (sheet := Sheet("layer", change(floats).shape, torch.float32)).parameter().copy_(change(gate))
    assert torch.equal(contents(sheet), change(floats)) and not sheet.is_quantized
    assert ledger.notices.lines()[0].endswith(f"so they are expanded. Skip them when quantizing: {GATE}")


def test_no_write_to_a_quantized_weight_is_lost(weights):
    (gate, _), _, _ = weights
    with pytest.raises(ValueError, match=f"changes the weight of {GATE}"):
        gate[5:].mul_(2)
    (weight := (sheet := Sheet("layer", gate.shape, torch.float32)).parameter()).copy_(gate)
    for write in (lambda: weight.data[:, 3].zero_(), lambda: setattr(weight, "data", torch.ones(gate.shape))):
        with pytest.raises(ValueError, match="computes with the weight of layer"):
            write()
    sheet.close()
    with pytest.raises(RuntimeError, match="which qlinear has replaced"):
        weight.sum()


def test_layers_for_multi_token_prediction_have_stand_ins_too(tmp_path):
    folder = Folder.quantized(tmp_path, gptq_config(), as_gptq)
    folder.tensors |= {
        f"mtp.{name}": one for name, one in folder.tensors.items() if name.startswith((UP, "model.norm"))
    }
    found = {name: one for name, one in view_of(folder.write())[0].items() if name.startswith("mtp.")}
    assert found.keys() == {f"mtp.{UP}.weight", "mtp.model.norm.weight"}
    assert torch.equal(found[f"mtp.{UP}.weight"].floats(), folder.codes[UP].weight)


def test_a_shard_that_no_kernel_takes_names_its_layer(tmp_path):
    tensors, _ = view_of(make("llama-fp8-block", tmp_path))
    (sheet := Sheet("layer", (512, 64), torch.float32)).parameter().copy_(tensors[f"{GATE}.weight"][:, 64:128])
    with pytest.raises(ValueError, match=f"cannot shard {GATE}: .* --tensor-parallel-size"):
        sheet.parts(slice(None))


@pytest.mark.parametrize("skip", [[], ["layers.0"]])
@pytest.mark.parametrize(
    "name",
    ["GPT2LMHeadModel", "MixtralForCausalLM", "GptOssForCausalLM", "GraniteMoeForCausalLM", "Llama4ForCausalLM"],
)
def test_the_view_is_the_architectures_original_float_checkpoint(tmp_path, name, skip):
    (model := tiny_model(name)).save_pretrained(tmp_path / "original")
    copy.deepcopy(model).save_pretrained(tmp_path / "newer", save_original_format=False)
    skip = [one.replace("layers", "h") for one in skip] if "GPT2" in name else skip
    qlinear.quantize_checkpoint(tmp_path / "newer", tmp_path / "out", "w8a16", skip=skip, device="cpu")
    (found, _), expected = view_of(tmp_path / "out"), load_file(tmp_path / "original" / "model.safetensors")
    assert found.keys() == expected.keys() and any(isinstance(one, StandIn) for one in found.values())
    for key, tensor in found.items():
        values = tensor.floats() if isinstance(tensor, StandIn) else tensor.float()
        assert torch.equal(values, expected[key].float()) or distance(values, expected[key].float()) < 0.01, key


@pytest.mark.parametrize(("owner", "options"), [("o_proj", {}), ("kv_b_proj", {"input_scale": 0.001})])
def test_each_token_gets_its_own_scale_where_vllm_would_spoil_a_shared_one(owner, options):
    layer = QuantLinear.from_float(torch.nn.Linear(128, 16, bias=False), "fp8-tensor", **options)
    served = as_module(owner, PackedLayer(layer.packed, layer.scheme), None, torch.float32)
    identity_and_padding = torch.cat([torch.eye(128), torch.full((1, 128), 1e30)])
    assert distance(served(identity_and_padding)[:128].T, layer.dequantize()) < 1e-6
    assert distance(layer(identity_and_padding)[:128].T, layer.dequantize()) > 0.1
