"""Every file comes from the revision and the cache that were asked for. The hub here is a cache made by hand."""

import pytest
import torch

import qlinear
from qlinear.checkpoints.discovery import SIDE_CONFIGS
from tiny_checkpoints import Folder, add_tokenizer, distance, float_model, logits

NAME = "someone/model"
CODE = """
import transformers

class OwnConfig(transformers.LlamaConfig):
    model_type = "own"

class OwnModel(transformers.LlamaForCausalLM):
    config_class = OwnConfig
    revision = {revision!r}
"""


@pytest.fixture
def cache(tmp_path):
    original, repository = float_model(), tmp_path / "cache" / "models--someone--model"
    (repository / "refs").mkdir(parents=True)
    for revision, commit in (("main", "a" * 40), ("pinned", "b" * 40)):
        (repository / "refs" / revision).write_text(commit)
        original.save_pretrained(snapshot := repository / "snapshots" / commit)
        add_tokenizer(snapshot)
        (snapshot / "own.py").write_text(CODE.format(revision=revision))
        folder, classes = Folder(snapshot), {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
        folder.config |= {"model_type": "own", "architectures": ["OwnModel"], "auto_map": classes}
        folder.write()
    return tmp_path / "cache", original


@pytest.mark.parametrize(
    ("keywords", "expected"),
    [({}, "main"), ({"revision": "pinned"}, "pinned"), ({"code_revision": "pinned"}, "pinned")],
)
def test_remote_code_is_that_of_the_revision(cache, keywords, expected):
    folder, original = cache
    hub = {"cache_dir": folder, "local_files_only": True, "trust_remote_code": True}
    model = qlinear.from_pretrained(NAME, "w8a16", **hub, **keywords)
    assert model.revision == expected and distance(logits(model), logits(original)) < 0.02


def test_remote_code_is_saved_and_copied_with_the_model(cache, tmp_path):
    snapshot = next(cache[0].glob("*/snapshots/b*"))
    qlinear.quantize_checkpoint(snapshot, tmp_path / "out", group_size=64, trust_remote_code=True)
    model = qlinear.from_pretrained(tmp_path / "out", trust_remote_code=True)
    model.save_pretrained(tmp_path / "saved")
    again = qlinear.from_pretrained(tmp_path / "saved", trust_remote_code=True)
    assert again.revision == "pinned" and torch.equal(logits(again), logits(model))


def test_a_checkpoints_own_generate_runs_if_it_is_trusted(tmp_path):
    float_model().save_pretrained(tmp_path)
    (tmp_path / "custom_generate").mkdir()
    (tmp_path / "custom_generate" / "generate.py").write_text("def generate(model, **_):\n    return 'own'")
    assert qlinear.from_pretrained(tmp_path, "w8a16", trust_remote_code=True).generate() == "own"


def test_a_cached_model_loads_though_the_hub_refuses_the_token(cache, monkeypatch):
    """The hub's client serves cached files then, but raises for those that it has on record as absent."""
    folder, original = cache
    records = folder / "models--someone--model" / ".no_exist" / ("a" * 40)
    records.mkdir(parents=True)

    def download(name, file, **keywords):
        if path := next(folder.glob(f"*/snapshots/a*/{file}"), None):
            return path
        raise OSError("401 Client Error")

    monkeypatch.setattr("qlinear.checkpoints.read.hf_hub_download", download)
    keywords = {"cache_dir": folder, "local_files_only": True, "trust_remote_code": True}
    with pytest.raises(OSError, match="cannot be had from the hub: 401"):  # the file may exist, and matter
        qlinear.from_pretrained(NAME, "w8a16", **keywords)
    for file in (*SIDE_CONFIGS, "adapter_config.json", "custom_generate/generate.py"):
        (records / file).parent.mkdir(exist_ok=True)
        (records / file).touch()
    assert distance(logits(qlinear.from_pretrained(NAME, "w8a16", **keywords)), logits(original)) < 0.02
