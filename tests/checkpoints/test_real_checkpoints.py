"""Checkpoints that the real tools wrote, against the weights and logits that those tools give."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

import qlinear
from qlinear.cli import main
from tiny_checkpoints import SHARED, assert_same_layers, bits_in, distance, needs_shared, quantized_layers

pytestmark = [needs_shared, pytest.mark.filterwarnings("ignore:qlinear")]
FP4 = SHARED.with_name(f"{SHARED.name}-fp4")
LOADABLE = {
    path.parent.name: path.parent for folder in (SHARED, FP4) for path in sorted(folder.glob("*/expected.safetensors"))
}
OWN_FORMATS = {"gptoss-mxfp4": "mxfp4", "modelopt-nvfp4": "modelopt"}
# Above what rounding alone does to these models' logits, and well below what losing any one layer does.
BOUNDS = {torch.float32: 1e-5, torch.float16: 0.003, torch.bfloat16: 0.025, "int8": 0.05, "e4m3": 0.09}


@pytest.mark.parametrize("name", LOADABLE)
@torch.no_grad()
def test_weights_and_logits(name, device):
    expected = load_file(LOADABLE[name] / "expected.safetensors")
    model = qlinear.from_pretrained(
        LOADABLE[name], device_map=device, dtype="auto" if device == "cuda" else torch.float32
    )
    layers = quantized_layers(model)
    for key in expected.keys() - {"input_ids", "logits"}:
        assert torch.equal(layers[key.removeprefix("weight.")].dequantize().cpu(), expected[key])
    assert all(layer.kernel_for(32) != "reference" for layer in layers.values())

    bound = max(BOUNDS[layer.scheme.activations or model.dtype] for layer in layers.values())
    if ("moe" in name or "gptoss" in name) and device == "cuda":
        bound = 0.06  # rounding can flip a routing choice
    assert distance(model(expected["input_ids"].to(device)).logits.cpu(), expected["logits"]) < bound


@pytest.mark.parametrize("name", LOADABLE)
@torch.no_grad()
def test_saving_and_packing_change_nothing(name, tmp_path):
    model = qlinear.from_pretrained(LOADABLE[name])
    model.save_pretrained(tmp_path / "saved")
    saved = json.loads((tmp_path / "saved" / "config.json").read_text())["quantization_config"]["quant_method"]
    assert saved == (
        "gptq" if "desc-act" in name or "actorder" in name else OWN_FORMATS.get(name, "compressed-tensors")
    )
    main(["pack", str(LOADABLE[name]), str(tmp_path / "packed"), "--device", "cpu"])
    main(["pack", str(tmp_path / "packed"), str(tmp_path / "back"), "--to", saved, "--device", "cpu"])

    tokens = load_file(LOADABLE[name] / "expected.safetensors")["input_ids"]
    for folder in ("saved", "packed", "back"):
        again = qlinear.from_pretrained(tmp_path / folder)
        assert_same_layers(again, model)
        assert torch.equal(again(tokens).logits, model(tokens).logits), folder
    for folder in ("saved", "back") if LOADABLE[name].parent == FP4 else ():
        assert bits_in(tmp_path / folder) == bits_in(LOADABLE[name]), folder


def test_nvfp4_without_stored_results_runs_as_the_real_package_runs_it():
    pytest.importorskip("compressed_tensors")
    folder = SHARED / "llmcompressor-nvfp4-refuse"
    theirs, tokens = transformers.AutoModelForCausalLM.from_pretrained(folder), torch.arange(24).view(2, 12)
    with torch.no_grad():
        found, expected = qlinear.from_pretrained(folder)(tokens).logits, theirs(tokens).logits
    assert distance(found.float(), expected.float()) < BOUNDS[torch.bfloat16]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("autoawq-gemv-refuse", "gemv"),
        ("gptqmodel-fp8-divisor-refuse", "scales divide the weights"),
        ("llmcompressor-hadamard-refuse", "hadamard transform .* rotation at run time"),
    ],
)
def test_refusals(name, cause):
    with pytest.raises(ValueError, match=f"config.json: .*{cause}"):
        qlinear.from_pretrained(SHARED / name)
