"""Checkpoints that the real tools wrote, against the weights and logits that those tools give."""

import json

import pytest
import torch
from safetensors.torch import load_file

import qlinear
from qlinear.cli import main
from tiny_checkpoints import SHARED, assert_same_layers, distance, needs_shared, quantized_layers

pytestmark = [needs_shared, pytest.mark.filterwarnings("ignore:qlinear")]
LOADABLE = sorted(path.parent.name for path in SHARED.glob("*/expected.safetensors"))
# Above what rounding alone does to these models' logits, and well below what losing any one layer does.
BOUNDS = {torch.float32: 1e-5, torch.float16: 0.003, torch.bfloat16: 0.025, "int8": 0.05, "e4m3": 0.09}


@pytest.mark.parametrize("name", LOADABLE)
@torch.no_grad()
def test_weights_and_logits(name, device):
    expected = load_file(SHARED / name / "expected.safetensors")
    model = qlinear.from_pretrained(
        SHARED / name, device_map=device, dtype="auto" if device == "cuda" else torch.float32
    )
    layers = quantized_layers(model)
    for key in expected.keys() - {"input_ids", "logits"}:
        assert torch.equal(layers[key.removeprefix("weight.")].dequantize().cpu(), expected[key])
    assert all((layer.kernel_for(32) == "reference") == (device == "cpu") for layer in layers.values())

    bound = max(BOUNDS[layer.scheme.activations or model.dtype] for layer in layers.values())
    if "moe" in name and device == "cuda":
        bound = 0.06  # rounding can flip a routing choice
    assert distance(model(expected["input_ids"].to(device)).logits.cpu(), expected["logits"]) < bound


@pytest.mark.parametrize("name", LOADABLE)
@torch.no_grad()
def test_saving_and_packing_change_nothing(name, tmp_path):
    model = qlinear.from_pretrained(SHARED / name)
    model.save_pretrained(tmp_path / "saved")
    saved = json.loads((tmp_path / "saved" / "config.json").read_text())["quantization_config"]["quant_method"]
    assert saved == ("gptq" if "desc-act" in name or "actorder" in name else "compressed-tensors")
    main(["pack", str(SHARED / name), str(tmp_path / "packed"), "--device", "cpu"])
    main(["pack", str(tmp_path / "packed"), str(tmp_path / "back"), "--to", saved, "--device", "cpu"])

    tokens = load_file(SHARED / name / "expected.safetensors")["input_ids"]
    for folder in ("saved", "packed", "back"):
        again = qlinear.from_pretrained(tmp_path / folder)
        assert_same_layers(again, model)
        assert torch.equal(again(tokens).logits, model(tokens).logits), folder


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("autoawq-gemv-refuse", "gemv"),
        ("gptqmodel-fp8-divisor-refuse", "scales divide the weights"),
        ("llmcompressor-hadamard-refuse", "hadamard transform .* rotation at run time"),
        ("llmcompressor-nvfp4-refuse", "nvfp4"),
    ],
)
def test_refusals(name, cause):
    with pytest.raises(ValueError, match=f"config.json: .*{cause}"):
        qlinear.from_pretrained(SHARED / name)
