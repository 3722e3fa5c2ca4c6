"""Runs the real harness, on data that is made up here."""

import json
import math
import re
import shutil

import pytest
import torch
import transformers

import qlinear
from qlinear.cli import main
from qlinear.evaluate.divergence import divergence, logits_of
from tiny_checkpoints import add_tokenizer, failure, float_model, logits

lm_eval = pytest.importorskip("lm_eval")


def words(count):
    return " ".join(f"t{token}" for token in torch.randint(3, 96, (count,)).tolist())


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    torch.manual_seed(0)
    home = tmp_path_factory.mktemp("harness")
    float_model(max_position_embeddings=512).save_pretrained(home / "float")
    add_tokenizer(home / "float")
    qlinear.quantize_checkpoint(home / "float", home / "small", group_size=64)
    problems = "\r\n".join(json.dumps({"question": words(5), "answer": f"{words(3)}\n#### 7"}) for _ in range(8))
    files = {
        "gsm8k/test.jsonl": problems,
        "gsm8k/train.jsonl": problems,
        "lambada/lambada_test.jsonl": "\n\n".join(json.dumps({"text": words(12)}) for _ in range(6)),
        "wikitext-2-raw/wiki.test.raw": "".join(
            f" \n = t{i} = \n \n {words(30)}\n = = t9 = = \n {words(9)}\n" for i in range(3)
        ),
    }
    for name, text in files.items():
        (home / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        (home / "data" / name).write_text(text, encoding="utf-8-sig")
    return home


@pytest.fixture(autouse=True)
def index_only_our_tasks(monkeypatch):
    """Indexing all of the harness's tasks takes ten seconds a run."""
    from lm_eval.tasks._index import TaskIndex

    build = TaskIndex.build
    folders = ("gsm8k", "lambada", "wikitext")
    monkeypatch.setattr(TaskIndex, "build", lambda _, paths: build([path / name for path in paths for name in folders]))


def command(home, *flags, model="small"):
    return ["eval", str(home / model), "--data-dir", str(home / "data"), *map(str, flags)]


def test_every_task_beside_its_baseline(home, device, tmp_path, capsys):
    flags = ["--tasks", "gsm8k,lambada_openai,wikitext", "--baseline", home / "float", "--max-kl", 0.1]
    flags += [
        "--limit",
        4,
        "--gen_kwargs",
        "max_gen_toks=3",
        "--output_path",
        tmp_path,
        "--use_cache",
        tmp_path / "cache",
    ]
    main(
        command(
            home, *flags, "--device", device, "--model_args", f"dtype={'float16' if device == 'cuda' else 'float32'}"
        )
    )
    shown = capsys.readouterr().out.rpartition(" against ")[2]

    saved = {path.parent.name[-5:]: json.loads(path.read_text()) for path in tmp_path.rglob("results*.json")}
    before, after = (saved[name]["results"]["wikitext"]["word_perplexity,none"] for name in ("float", "small"))
    assert before != after and saved["small"]["n-samples"]["wikitext"]["original"] == 3
    assert saved["small"]["n-shot"]["gsm8k"] == 5 and saved["small"]["n-samples"]["gsm8k"]["effective"] == 4
    assert re.search(
        rf"wikitext +word_perplexity ↓ +{before:.4f} +{after:.4f} +{re.escape(f'{after - before:+.4f}')} ± ", shown
    )
    assert re.search(r"gsm8k +exact_match \(strict-match\) ↑", shown) and re.search("lambada_openai +acc ↑", shown)
    assert 0 < float(re.search(r"KL from the baseline: (\S+) ±", shown)[1]) < 0.1


def test_thresholds_set_the_exit_status(home, capsys):
    flags = ["--tasks", "wikitext", "--baseline", home / "float", "--max-kl", 0, "--max-drop", 0, "--device", "cpu"]
    assert failure(*command(home, *flags, "--scheme", "w4a16", model="float")) == 3
    assert "KL is " in capsys.readouterr().err
    main(command(home, *flags, model="float"))
    assert "+0.0000 ± 0.0000" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--tasks", "wikitext", "--max-kl", 1], "need --baseline"),
        (["--tasks", "wikitext", "--baseline", "no/such/folder"], "neither a folder"),
        (["--tasks", "wikitxt"], "Tasks not found: wikitxt"),
        (["--tasks", "lambada_standard"], "--data-dir serves gsm8k"),
        (["--tasks", "wikitext", "--data-dir", "nowhere"], "expected one file like nowhere"),
        (["--tasks", "wikitext", "--model", "hf"], "not with --model"),
        (["--tasks", "wikitxt", "--tasks", "wikitext"], "Tasks not found: wikitxt"),
        (["--tasks", "wikitext", "--model_args", "dtpye=float32"], "unexpected keyword argument 'dtpye'"),
    ],
)
def test_bad_arguments(home, flags, message):
    assert message in failure(*command(home, *flags))


def test_the_model_type_serves_the_python_api_and_repeats_itself(home, device):
    from qlinear.evaluate.local_tasks import local_task

    main(["pack", str(home / "small"), str(home / "packed"), "--overwrite"])
    dtype, runs = "bfloat16" if device == "cuda" else "float32", []
    for name in ("small", "packed", "float"):
        keywords = {"tasks": [local_task("lambada_openai", home / "data")], "device": device, "bootstrap_iters": 0}
        arguments = f"pretrained={home / name},dtype={dtype}"
        results = lm_eval.simple_evaluate("qlinear", arguments, batch_size="auto", max_batch_size=4, **keywords)
        runs.append(results["results"]["lambada_openai"]["perplexity,none"])
    assert runs[0] == runs[1] != runs[2]


def test_differences_are_paired():
    from qlinear.evaluate.comparison import compare

    def run(scores):
        samples = [{"doc_id": index, "filter": "none", "acc": score} for index, score in enumerate(scores)]
        return {"results": {"a": {"acc,none": sum(scores) / 4, "acc_stderr,none": 9.0}}, "samples": {"a": samples}}

    (row,) = compare(run([1, 1, 0, 0]), run([1, 0, 0, 0]))
    assert (row.drop, row.difference_stderr) == (0.5, 0.25)


def test_divergence_of_known_distributions():
    p, q = torch.tensor([[0.75, 0.25, 0.0]]).log(), torch.tensor([[0.25, 0.5, 0.25]]).log()
    found = divergence([p, p.expand(3, 3)], [q, p.expand(3, 3)])
    assert found.kl == pytest.approx((0.75 * math.log(3) - 0.25 * math.log(2)) / 4)
    assert (found.agreement, found.tokens) == (0.75, 4)


@pytest.mark.parametrize("spoilt", [math.nan, math.inf])
def test_logits_that_overflow_in_either_model_give_no_kl(spoilt):
    good, bad = torch.zeros(2, 3), torch.tensor([[0, 0, 0], [spoilt, 0, 0]])
    assert all(math.isnan(divergence([p], [q]).kl) for p, q in [(good, bad), (bad, good), (bad, bad)])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b'{"text": "t1 t2"}\n\n{"body": "t1 t2"}', 'test.jsonl, line 3 needs text under "text"'),
        (b'{"text": null}', 'line 1 needs text under "text"'),
        (b'"t1 t2"', 'line 1 needs text under "text"'),
        (b'{"text": "t1 t2"}\n{"text"', "line 2: not valid JSON"),
        (b'{"text": "caf\xe9"}', "test.jsonl is not UTF-8"),
    ],
)
def test_bad_data_files(tmp_path, data, message):
    from qlinear.evaluate.local_tasks import local_task

    (tmp_path / "lambada").mkdir()
    (tmp_path / "lambada" / "test.jsonl").write_bytes(data)
    with pytest.raises(ValueError, match=message):
        local_task("lambada_openai", tmp_path)


def test_a_threshold_does_not_pass_for_want_of_metrics(home, tmp_path):
    flags = ["--tasks", "lambada_openai", "--baseline", home / "float", "--max-drop", 0, "--device", "cpu"]
    assert "no metric" in failure(*command(home, *flags, "--predict_only", "--output_path", tmp_path))


def test_a_baseline_without_weights_is_refused_before_the_first_run(home, tmp_path, monkeypatch):
    shutil.copy(home / "float" / "config.json", tmp_path)
    monkeypatch.setattr("qlinear.evaluate.run.run_harness", lambda *_, **__: pytest.fail("the run has begun"))
    assert "has neither model.safetensors" in failure(*command(home, "--tasks", "wikitext", "--baseline", tmp_path))


def test_the_model_type_finds_its_device_and_keeps_a_quantized_head(home, tmp_path):
    from qlinear.plugins.lm_eval import QlinearLM

    expected = float_model()
    qlinear.quantize_model(expected, "w8a16", group_size=64, include="lm_head")
    expected.config.tie_word_embeddings = True  # as some tools leave it; the harness ties weights after loading
    expected.save_pretrained(tmp_path)
    add_tokenizer(tmp_path)
    model = QlinearLM.create_from_arg_string(f"pretrained={tmp_path}", {"device": None}).model
    assert model.device.type == ("cuda" if torch.cuda.is_available() else "cpu")
    assert torch.equal(logits(model.cpu()), logits(expected))


def test_logits_of_an_encoder_decoder_model():
    sizes = {"vocab_size": 96, "d_model": 64, "d_ff": 64, "num_heads": 2, "num_layers": 1}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0)).eval()
    expected = model(torch.tensor([[5, 6, 7]]), decoder_input_ids=torch.tensor([[0, 5, 6]])).logits[0, :-1]
    torch.testing.assert_close(next(logits_of(model, [[5, 6, 7]])), expected)


def scores(capsys):
    return re.findall(r"word_perplexity\W+([\d.]+)", capsys.readouterr().out)


def test_a_cache_never_gives_one_model_the_score_of_another(home, tmp_path, capsys):
    flags = ["--data-dir", str(home / "data"), "--tasks", "wikitext", "--device", "cpu"]

    def score(*own):
        main(["eval", str(tmp_path / "model"), *flags, "--use_cache", str(tmp_path / "cache"), *own])
        return scores(capsys)[-1]

    shutil.copytree(home / "float", tmp_path / "model")
    first, quantized = score(), score("--scheme", "w4a16")
    assert score() == first != quantized and len(list(tmp_path.glob("cache*"))) == 2
    float_model(max_position_embeddings=512).save_pretrained(tmp_path / "model")
    assert score() != first


def test_eval_chooses_layers_as_quantize_does(home, tmp_path, capsys):
    (tmp_path / "layers.toml").write_text('scheme = "w4a16"\ngroup_size = 64\n[[layers]]\nmatch = "lm_head"')
    choice = ["--config", str(tmp_path / "layers.toml"), "--skip", "self_attn", "--device", "cpu"]
    main(["quantize", str(home / "float"), str(tmp_path / "out"), *choice])
    main(command(home, "--tasks", "wikitext", "--device", "cpu", model=tmp_path / "out"))
    expected = scores(capsys)
    main(command(home, "--tasks", "wikitext", *choice, model="float"))
    assert scores(capsys) == expected and expected
