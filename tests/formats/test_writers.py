"""Every writer either holds a layer exactly, as its reader and the real package read it, or says that it cannot."""

import json
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from helpers import SCHEMES, make_case
from qlinear import QuantLinear
from qlinear.checkpoints.files import TensorFiles
from qlinear.checkpoints.packed import PackedLayer, packed_settings
from qlinear.checkpoints.registry import WRITERS, reader_for, stored_tensors, write_in
from qlinear.checkpoints.source import LayerSource
from qlinear.checkpoints.write import write_shards
from qlinear.formats.base import StoredModule, UnfitError
from qlinear.formats.settings import Settings
from qlinear.notices import Notices


def write(layer, save_format):
    def with_writer(writer):
        tensors = stored_tensors(writer, "layer", PackedLayer(layer.packed, layer.scheme))
        return tensors, json.loads(json.dumps(writer.settings([], {}) if writer else packed_settings()))

    return write_in(save_format, with_writer)


def read(tensors, config, n, k):
    with tempfile.TemporaryDirectory() as folder:
        save_file(tensors, path := Path(folder, "model.safetensors"))
        stored = StoredModule(TensorFiles([path], path), "layer", "layer", ("Linear",), n, k)
        source, notices = LayerSource(stored, reader_for(Settings(config, "")).prepare(stored), False), Notices()
        layer = QuantLinear(*source.load(torch.device("cpu"), notices), None, torch.float32)
    assert stored.claimed == tensors.keys() and not notices
    return layer


@st.composite
def layers(draw):
    scheme = draw(st.sampled_from(list(SCHEMES)))
    kind, _, _, inputs, _ = SCHEMES[scheme]
    options = {"scale_dtype": draw(st.sampled_from([torch.bfloat16, torch.float16, torch.float32]))}
    if kind == "int4" or inputs is None:
        options["group_size"] = draw(st.sampled_from([32, 64, 128, 256, -1]))
        options["zeros"] = draw(st.sampled_from([None, torch.int8, *[torch.float16] * (scheme == "w4a16")]))
        options["act_order"] = draw(st.sampled_from([False, False, True]))
    else:
        options["group_size"] = draw(st.sampled_from([None, None, 128, -1]))
    if inputs:
        asymmetric = [{"symmetric_activations": False}, {"input_scale": 0.1, "input_zero": -3}] * (inputs == "int8")
        options |= draw(st.sampled_from([{}, {"input_scale": 0.03}, *asymmetric]))
    n, k = draw(st.sampled_from([1, 5, 16, 128, 200])), draw(st.sampled_from([1, 24, 100, 128, 192, 200, 256, 384]))
    torch.manual_seed(draw(st.integers(0, 99)))
    return make_case(n, k, "cpu", scheme=scheme, **options).layer


@pytest.mark.filterwarnings("ignore:qlinear.*uneven groups")
@settings(max_examples=300)
@given(layers())
def test_a_layer_comes_back_exactly_or_is_refused(layer):
    x = torch.randn(3, layer.in_features)
    for save_format in WRITERS:
        try:
            tensors, config = write(layer, save_format)
        except UnfitError:
            assert save_format != "packed"
            continue
        back = read(tensors, config, layer.out_features, layer.in_features)
        assert torch.equal(back.dequantize(), layer.dequantize()), save_format
        assert torch.equal(back(x), layer(x)), save_format
        if save_format == "packed":  # and from there, out again
            assert all(torch.equal(tensor, layer.state_dict()[name]) for name, tensor in back.state_dict().items())
            assert torch.equal(read(*write(back, "packed"), *layer.weight.shape)(x), layer(x))


@settings(max_examples=150)
@given(layers())
def test_the_real_package_reads_the_same_weights(layer):
    compressed_tensors = pytest.importorskip("compressed_tensors")
    try:
        tensors, config = write(layer, "compressed-tensors")
    except UnfitError:
        return
    scheme = compressed_tensors.QuantizationConfig.model_validate(config).config_groups["group_0"]
    state = {name.removeprefix("layer."): tensor for name, tensor in tensors.items()}
    if layer.scheme.weights.is_fp4:  # which it expands to bf16
        compressor = compressed_tensors.BaseCompressor.get_value_from_registry(config["format"])
        assert torch.equal(compressor.decompress(state, scheme)["weight"], layer.dequantize().bfloat16())
        return
    state["weight_scale"] = state["weight_scale"].float()  # or it would round the product to the scales' type
    compressor = compressed_tensors.BaseCompressor.get_value_from_registry(config["format"])
    assert torch.equal(compressor.decompress(state, scheme)["weight"], layer.dequantize())


@pytest.mark.parametrize(
    ("k", "options", "formats"),
    [
        (256, {}, ("compressed-tensors", "gptq", "packed")),
        (192, {"zeros": torch.int8}, ("compressed-tensors", "gptq", "packed")),  # in groups of 64
        (200, {}, ("gptq", "packed")),
        (256, {"act_order": True, "zeros": torch.int8}, ("gptq", "packed")),
        (256, {"act_order": True, "scheme": "w4a8-fp8"}, ("packed",)),
        (256, {"zeros": torch.float16}, ("packed",)),
        (96, {"scheme": "mxfp4"}, ("compressed-tensors", "mxfp4", "modelopt", "packed")),
        (96, {"scheme": "nvfp4"}, ("modelopt", "packed")),  # whose global scale multiplies
        (100, {"scheme": "mxfp4"}, ("packed",)),
        (200, {"scheme": "fp8-block"}, ("compressed-tensors", "packed")),
    ],
)
def test_which_formats_hold_what(k, options, formats):
    layer = make_case(64, k, "cpu", **options).layer
    for save_format in WRITERS:
        if save_format in formats:
            assert write(layer, save_format)[0]
        else:
            with pytest.raises(UnfitError, match=f"{save_format} cannot hold layer exactly"):
                write(layer, save_format)


@pytest.mark.parametrize(("zeros", "version"), [(None, "gptq"), (torch.int8, "gptq_v2")])
def test_gptq_is_v1_only_without_zero_points(zeros, version):
    tensors, config = write(make_case(64, 256, "cpu", zeros=zeros).layer, "gptq")
    assert config["checkpoint_format"] == version and config["sym"] == (zeros is None)
    assert bool((tensors["layer.qzeros"] == 0x77777777).all()) == (zeros is None)


def test_shards_are_bounded_and_indexed(tmp_path):
    tensors = {f"t{index}": torch.full((25,), float(index)) for index in range(5)}
    assert sum(write_shards(tmp_path, tensors.items(), limit=200).values()) == 500
    homes = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    assert sorted(set(homes.values())) == [f"model-0000{index}-of-00003.safetensors" for index in (1, 2, 3)]
    assert all(torch.equal(load_file(tmp_path / homes[name])[name], tensor) for name, tensor in tensors.items())


def test_the_safetensors_library_reads_what_we_write(tmp_path):
    dtypes = (torch.int8, torch.bfloat16, torch.float8_e4m3fn, torch.int64, torch.bool, torch.float32)
    tensors = {str(dtype): torch.arange(15.0).view(3, 5).to(dtype).T for dtype in dtypes}
    tensors |= {"scalar": torch.tensor(2.5), "empty": torch.ones(0, 3)}
    write_shards(tmp_path, tensors.items())
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), tensors, rtol=0, atol=0)
    assert [path.name for path in tmp_path.iterdir()] == ["model.safetensors"]
