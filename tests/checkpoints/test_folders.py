"""Writing a folder loses nothing of it or of the checkpoint, and passes on nothing private."""

import json
import os
import re
import stat
from pathlib import Path

import pytest
import torch
import transformers

import qlinear
from qlinear.cli import main
from qlinear.hf.companions import needed_files
from tiny_checkpoints import (
    Folder,
    add_tokenizer,
    as_awq,
    as_gptq,
    as_packed_ct,
    as_unpacked,
    ct_config,
    failure,
    float_model,
    gptq_config,
    logits,
)

USUAL = {"config.json", "generation_config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"}


@pytest.fixture
def source(tmp_path):
    float_model(intermediate_size=256).save_pretrained(tmp_path / "in")
    add_tokenizer(tmp_path / "in")
    return tmp_path / "in"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def create(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def pack(source, out, *flags):
    main(["pack", str(source), str(out), "--device", "cpu", *flags])
    return Folder(out)


def test_only_what_a_model_needs_is_copied(source, out):
    needed = {
        "README.md": "card",
        "LICENSE-2.0.txt": "licence",
        "qformer_tokenizer/vocab.txt": "words",
        "preprocessor_config.json": json.dumps({"auto_map": {"AutoProcessor": "own.Processor"}}),
        "own.py": 'from .helpers import x\nVOCAB_FILES_NAMES: dict = {"vocab_file": "words_v2.txt"}',
        "helpers.py": "x = 1",
        "words_v2.txt": "words",
        "additional_chat_templates/tools.jinja": "template",
        "modules.json": json.dumps([{"path": ""}, {"path": "1_Pooling"}, {"path": "../secret"}]),
        "1_Pooling/config.json": "{}",
    }
    private = [".env", "calibration.txt", "license_key.txt", "logs/config.json", "tokenizer_run.log", "train.py"]
    create(source, needed | dict.fromkeys([*private, "1_Pooling/notes.txt", "../secret/config.json"], "private"))
    summary = qlinear.quantize_checkpoint(source, out)
    assert contents(out).keys() == USUAL | needed.keys()
    assert summary.left == [name.replace("config.json", "") for name in private]
    assert all(name in str(summary) for name in summary.left)
    pack(out, out.with_name("packed"))
    assert contents(out.with_name("packed")).keys() == contents(out).keys()


def test_every_vocabulary_of_transformers_counts_as_needed(tmp_path):
    code = "".join(path.read_text() for path in Path(transformers.__file__).parent.glob("models/*/tokenization_*.py"))
    tables = "".join(re.findall(r"(?s)VOCAB_FILES_NAMES = \{(.*?)\}", code))
    create(tmp_path, dict.fromkeys(names := set(re.findall(r': "(.+?)"', tables)), ""))
    assert {path.name for path in needed_files(tmp_path)} == names and len(names) > 15


def test_local_paths_are_dropped(source, out):
    for name, key in (("config.json", "_name_or_path"), ("tokenizer_config.json", "special_tokens_map_file")):
        values = json.loads((source / name).read_text())
        create(source, {name: json.dumps(values | {key: "/clients/secret", "part": {"name_or_path": "secret"}})})
    qlinear.quantize_checkpoint(source, out)
    qlinear.from_pretrained(source, "w4a16").save_pretrained(out / "saved")
    assert not [name for name, data in contents(out).items() if b"secret" in data]


def test_a_tokenizer_is_followed_into_the_hubs_shared_blobs(source, out, tmp_path):
    snapshot, blobs = tmp_path / "models--a--b" / "snapshots" / "revision", tmp_path / "models--a--b" / "blobs"
    create(source, {"README.md": "card"})
    for folder in (snapshot, blobs, tmp_path / "blobs"):
        folder.mkdir(parents=True)
    for index, path in enumerate(list(source.iterdir())):
        (blobs / str(index)).symlink_to(path.rename(tmp_path / "blobs" / str(index)))
        (snapshot / path.name).symlink_to(f"../../blobs/{index}")
    qlinear.quantize_checkpoint(snapshot, out)
    assert contents(out).keys() == USUAL | {"README.md"} and not any(path.is_symlink() for path in out.iterdir())


@pytest.mark.parametrize(("name", "target"), [("tokenizer.json", "shared.json"), ("tokenizer_config.json",) * 2])
def test_a_tokenizer_may_be_a_link(source, out, tmp_path, name, target):
    (source / name).symlink_to((source / name).rename(tmp_path / target))
    qlinear.quantize_checkpoint(source, out)
    assert transformers.AutoTokenizer.from_pretrained(out)("t5 t9").input_ids == [5, 9]


@pytest.mark.parametrize(("kind", "cause"), [("private", "may be private"), ("broken", "broken"), ("lfs", "lfs pull")])
def test_no_output_goes_without_its_tokenizer(source, out, tmp_path, kind, cause):
    create(tmp_path, {"private": "{}", "in/lfs": "version https://git-lfs.github.com/spec/v1"})
    (source / "tokenizer.json").unlink()
    (source / "tokenizer.json").symlink_to((source if kind == "lfs" else tmp_path) / kind)
    assert cause in failure("quantize", source, out) and not out.exists()


def test_overwriting_replaces_the_checkpoint_and_nothing_else(source, out):
    create(source, {"README.md": "theirs", "chat_template.jinja": "old"})
    qlinear.quantize_checkpoint(source, out)
    (source / "chat_template.jinja").unlink()
    text = " ".join(f"t{index}" for index in range(3, 90))
    own = {".git/HEAD": "mine", "lora/adapter_config.json": "{}", "text.txt": text, "README.md": "mine"}
    create(out, own | {"model-00001-of-00002.safetensors": "stale", "quantize_config.json": "{}"})
    qlinear.quantize_checkpoint(
        source, out, "w8a16", calibration=out / "text.txt", samples=2, seq_len=32, overwrite=True
    )
    assert contents(out).keys() == USUAL | own.keys() and all((out / name).read_text() == own[name] for name in own)
    assert qlinear.from_pretrained(out).model.layers[0].mlp.up_proj.scheme.name == "w8a16"


def test_permissions_are_never_widened(source, out, monkeypatch):
    out.mkdir(0o700)
    monkeypatch.chdir(out)
    qlinear.quantize_checkpoint(source, ".")
    for path in out.iterdir():
        path.chmod(0o600)
    qlinear.quantize_checkpoint(source, out, overwrite=True)
    qlinear.from_pretrained(out).save_pretrained(out, max_shard_size="100KB")
    assert not any(stat.S_IMODE(path.stat().st_mode) & 0o077 for path in (out, *out.iterdir()))


def test_a_save_that_fails_at_any_step_leaves_its_source_whole(source, monkeypatch):
    model, before, rename = qlinear.from_pretrained(source, "w4a16"), contents(source), Path.rename
    for failing in range(6):
        steps = iter(range(100))

        def accident(*paths, failing=failing, steps=steps):
            if next(steps) == failing:
                raise KeyboardInterrupt
            return rename(*paths)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Path, "rename", accident)
            model.save_pretrained(source)
        assert contents(source) == before
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(transformers.modeling_utils, "safe_save_file", lambda *_, **__: 1 / 0)
        model.save_pretrained(source)
    assert contents(source) == before


def test_each_save_is_the_one_that_loads(source):
    for size in ("1GB", "100KB", "200KB", "1GB"):
        qlinear.quantize_model(model := float_model(intermediate_size=256))
        model.save_pretrained(source, max_shard_size=size)
        assert torch.equal(logits(qlinear.from_pretrained(source)), logits(model))
    assert contents(source).keys() == USUAL


def test_a_variant_does_not_break_the_weights_beside_it(source):
    before = contents(source)
    with pytest.raises(ValueError, match="has other weights"):
        qlinear.from_pretrained(source, "w4a16").save_pretrained(source, variant="small")
    assert contents(source) == before


def test_a_sharded_variant_loads(source, out):
    model = qlinear.from_pretrained(source, "w4a16")
    model.save_pretrained(out, variant="small", max_shard_size="100KB")
    assert torch.equal(logits(qlinear.from_pretrained(out, variant="small")), logits(model))


def test_overwriting_keeps_a_tokenizer_that_the_source_lacks(tmp_path, out):
    float_model().save_pretrained(tmp_path / "in")
    assert "no tokenizer" in str(qlinear.quantize_checkpoint(tmp_path / "in", out))
    add_tokenizer(out)
    qlinear.quantize_checkpoint(tmp_path / "in", out, overwrite=True)
    assert contents(out).keys() == USUAL


def test_shards_that_were_saved_over_a_file_win(source):
    (newer := float_model()).save_pretrained(source, max_shard_size="100KB")
    with pytest.warns(UserWarning, match="shards beside .* are newer|no quantized layer"):
        assert torch.equal(logits(qlinear.from_pretrained(source)), logits(newer))
    os.utime(source / "model.safetensors.index.json", (0, 0))
    with pytest.raises(ValueError, match="whichever is out of date"):
        qlinear.from_pretrained(source)


@pytest.mark.parametrize("prefix", ["mtp.layers.0.", "model.layers.2."])
def test_layers_that_predict_further_tokens_are_carried_through(source, out, tmp_path, prefix):
    folder = Folder(source)
    extra = {name.replace("model.layers.1.", prefix): one for name, one in folder.tensors.items() if ".1." in name}
    extra[f"{prefix}mlp.experts.down_proj"] = torch.randn(2, 8, 8)
    folder.tensors |= extra
    folder.config["num_nextn_predict_layers"] = 1
    qlinear.quantize_checkpoint(folder.write(), out)
    pack(out, tmp_path / "packed")
    for result in (Folder(out), pack(tmp_path / "packed", tmp_path / "back", "--to", "compressed-tensors")):
        assert all(torch.equal(result.tensors[name], tensor) for name, tensor in extra.items())
        assert {f"{prefix}mlp.up_proj", f"{prefix}mlp.experts.1.gate_proj"} < set(result.settings["ignore"])
    with pytest.warns(UserWarning, match="neither loaded nor saved again"):
        model = qlinear.from_pretrained(out)
    for part in (model, model.model):
        with pytest.raises(ValueError, match="would be lost"):
            part.save_pretrained(out)


@pytest.mark.parametrize(
    ("settings", "store", "options"),
    [
        (gptq_config(), as_gptq, {}),
        (gptq_config(bits=8), as_gptq, {"bits": 8}),
        ({"quant_method": "awq", "bits": 4, "group_size": 64}, as_awq, {"zeros": True}),
        (ct_config(), as_packed_ct, {}),
        ({"quant_method": "fp8"}, as_unpacked, {"fp8": True, "group": -1}),
    ],
)
def test_quantized_layers_that_are_not_run_change_their_format_too(tmp_path, out, settings, store, options):
    folder = Folder.quantized(tmp_path / "in", settings, store, **options)
    folder.config |= {"num_hidden_layers": 1, "num_nextn_predict_layers": 1}
    pack(folder.write(), tmp_path / "packed")
    result = pack(tmp_path / "packed", out, "--to", "compressed-tensors")
    result.config["num_hidden_layers"] = 2
    folder.check(qlinear.from_pretrained(result.write(), "w8a16" if "fp8" in options else None))


KV_SCHEME = {"type": "float", "num_bits": 8, "strategy": "tensor", "symmetric": True, "dynamic": False}
KV_SCALES = {f"model.layers.{i}.self_attn.{kind}_scale": torch.rand(1) for i in range(2) for kind in "kv"}


def test_kv_cache_scales_keep_their_scheme_on_every_route(source, out, tmp_path):
    folder = Folder(source)
    folder.tensors |= KV_SCALES
    attention = {"targets": ["LlamaAttention"], "input_activations": KV_SCHEME}
    folder.config["quantization_config"] = ct_config() | {
        "config_groups": {"a": attention},
        "kv_cache_scheme": KV_SCHEME,
    }
    qlinear.quantize_checkpoint(folder.write(), out)
    pack(out, tmp_path / "packed")
    pack(tmp_path / "packed", tmp_path / "back", "--to", "compressed-tensors")
    for name in ("in", "packed"):
        qlinear.from_pretrained(tmp_path / name, "w4a16").save_pretrained(tmp_path / f"{name}-saved")
    for result in (Folder(tmp_path / name) for name in ("out", "back", "in-saved", "packed-saved")):
        assert (
            result.settings["kv_cache_scheme"] == KV_SCHEME and attention in result.settings["config_groups"].values()
        )
        assert all(torch.equal(result.tensors[name], scale) for name, scale in KV_SCALES.items())


def test_a_native_fp8_kv_scheme_is_translated(tmp_path, out):
    settings = {"quant_method": "fp8", "kv_cache_scheme": "static"}
    folder = Folder.quantized(tmp_path / "in", settings, as_unpacked, fp8=True, group=-1)
    folder.tensors |= KV_SCALES
    assert pack(folder.write(), out, "--to", "compressed-tensors").settings["kv_cache_scheme"] == KV_SCHEME
