"""lm-eval's own `hf` model type, handed a model that was quantized in memory."""

import json

import pytest
import torch

import qlinear
from qlinear.kernels import ops
from tiny_checkpoints import add_tokenizer, float_model, quantized_layers

pytest.importorskip("lm_eval")


@pytest.fixture
def score(tmp_path):
    """Evaluates with an automatic batch size. Returns the perplexity, and the batch sizes that were chosen."""
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    texts = [" ".join(f"t{token}" for token in row) for row in torch.randint(3, 96, (8, 12)).tolist()]
    (tmp_path / "test.jsonl").write_text("\n".join(json.dumps({"text": text, "last": "t7"}) for text in texts))
    task = {
        "task": "made_up",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "test.jsonl")}, "cache_dir": str(tmp_path)},
        "test_split": "test",
        "output_type": "loglikelihood",
        "doc_to_text": "{{text}}",
        "doc_to_target": " {{last}}",
        "metric_list": [{"metric": "perplexity", "aggregation": "perplexity", "higher_is_better": False}],
    }
    tokenizer = add_tokenizer(tmp_path)

    def score(model):
        wrapped = HFLM(model, tokenizer=tokenizer, batch_size="auto", max_batch_size=8)
        manager = TaskManager(include_defaults=False)
        results = simple_evaluate(wrapped, tasks=[dict(task)], task_manager=manager, bootstrap_iters=0)
        return results["results"]["made_up"]["perplexity,none"], set(wrapped.batch_sizes.values())

    return score


def converted(device):
    model = float_model().to(torch.bfloat16)
    qlinear.quantize_model(model, "w4a16")
    return model.to(device)


def test_the_quantized_layers_run_and_the_score_repeats(score, device):
    model, kernels = converted(device), {}
    for name, layer in quantized_layers(model).items():
        layer.register_forward_pre_hook(lambda layer, x, name=name: kernels.update({name: layer.kernel_for(*x)}))
    assert score(model) == score(model)
    assert kernels.keys() == quantized_layers(model).keys()
    assert "reference" not in kernels.values()


def test_the_batch_shrinks_when_a_kernel_runs_out_of_memory(score, device, monkeypatch):
    model, linear = converted(device), ops.linear
    exact, _ = score(model)

    def cramped(x, *arguments):
        if len(x) > 2:
            raise RuntimeError("CUDA out of memory. Tried to allocate 1 GiB")  # as the stable ABI passes it on
        return linear(x, *arguments)

    monkeypatch.setattr(ops, "linear", cramped)
    with pytest.raises(torch.OutOfMemoryError):
        model(torch.ones(3, 4, dtype=torch.long, device=device))
    assert score(model) == (pytest.approx(exact, rel=0.01), {2})
