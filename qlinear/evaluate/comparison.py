"""Two lm-eval results side by side, with the standard error of each difference."""

import math
import random
import statistics
from collections.abc import Iterator
from typing import Any, NamedTuple

from lm_eval.api.registry import get_metric_aggregation

from qlinear.notices import table

RESAMPLED = ("perplexity", "word_perplexity", "byte_perplexity", "bits_per_byte")
RESAMPLES = 300


class Row(NamedTuple):
    task: str
    metric: str
    baseline: float
    baseline_stderr: float | None
    value: float
    stderr: float | None
    difference_stderr: float | None
    higher_is_better: bool

    @property
    def drop(self) -> float:
        """How much worse, as a share of the baseline."""
        loss = (self.baseline - self.value) * (1 if self.higher_is_better else -1)
        return loss / abs(self.baseline) if self.baseline else 0 if loss <= 0 else math.inf


def compare(baseline: dict[str, Any], other: dict[str, Any]) -> Iterator[Row]:
    for task, values in other["results"].items():
        before = baseline["results"][task]
        for key, value in values.items():
            metric, _, filter_name = key.partition(",")
            if not filter_name or metric.endswith("_stderr") or not isinstance(value, int | float):
                continue
            errors = [_number(one.get(f"{metric}_stderr,{filter_name}")) for one in (before, values)]
            scores = [_scores(run, task, metric, filter_name) for run in (baseline, other)]
            spread = _paired_stderr(metric, value, scores[0], scores[1])
            if spread is None and errors[0] is not None and errors[1] is not None:
                spread = math.hypot(errors[0], errors[1])
            name = metric if filter_name == "none" else f"{metric} ({filter_name})"
            higher = other.get("higher_is_better", {}).get(task, {}).get(metric) is not False
            yield Row(task, name, float(before[key]), errors[0], float(value), errors[1], spread, higher)


def comparison_table(rows: list[Row]) -> str:
    def shown(value: float, stderr: float | None, sign: str = "") -> str:
        return f"{value:{sign}.4f}" + ("" if stderr is None else f" ± {stderr:.4f}")

    cells = [
        [
            row.task,
            f"{row.metric} {'↑' if row.higher_is_better else '↓'}",
            shown(row.baseline, row.baseline_stderr),
            shown(row.value, row.stderr),
            shown(row.value - row.baseline, row.difference_stderr, "+"),
        ]
        for row in rows
    ]
    return table([["task", "metric", "baseline", "quantized", "difference"], *cells])


def _scores(run: dict[str, Any], task: str, metric: str, filter_name: str) -> dict[int, Any]:
    samples = run.get("samples", {}).get(task, ())
    return {one["doc_id"]: one[metric] for one in samples if one["filter"] == filter_name and metric in one}


def _paired_stderr(metric: str, value: float, before: dict[int, Any], after: dict[int, Any]) -> float | None:
    """Both models meet the same examples, so the difference is far surer than either score."""
    if before.keys() != after.keys() or len(after) < 2:
        return None
    if metric in RESAMPLED:
        aggregate, generator = get_metric_aggregation(metric), random.Random(0)
        draws = (generator.choices(list(after), k=len(after)) for _ in range(RESAMPLES))
        differences = [aggregate([after[i] for i in draw]) - aggregate([before[i] for i in draw]) for draw in draws]
        return float(statistics.stdev(differences)) if all(map(math.isfinite, differences)) else None
    scores = [_number(score) for score in after.values()]
    if None in scores or not math.isclose(statistics.fmean(map(float, after.values())), value, abs_tol=1e-9):
        return None  # the metric is no mean
    return float(statistics.stdev(float(after[i]) - float(before[i]) for i in after) / len(after) ** 0.5)


def _number(value: Any) -> float | None:
    return float(value) if isinstance(value, int | float) else None
