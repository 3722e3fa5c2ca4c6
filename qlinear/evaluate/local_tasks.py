"""lm-eval's stock tasks, with their prompts and metrics, on local copies of their data."""

import io
import re
from pathlib import Path
from typing import Any

import datasets
import lm_eval.tasks

from qlinear.plugins.lm_eval import task_definition
from qlinear.textfiles import json_lines, read_text

TASKS = {  # name: (the stock definition, the files of each split)
    "gsm8k": ("gsm8k/gsm8k.yaml", {"test": "gsm8k*/test*.jsonl", "train": "gsm8k*/train*.jsonl"}),
    "lambada_openai": ("lambada/lambada_openai.yaml", {"test": "lambada*/*test*.jsonl"}),
    "wikitext": ("wikitext/wikitext.yaml", {"test": "wikitext*/wiki.test.raw"}),
}
FIELDS = {"gsm8k": ("question", "answer"), "lambada_openai": ("text",), "wikitext": ("page",)}
MAX_DATA_FILE = 32_000_000  # characters; the largest of these tasks' own files has about 4 million
TITLE = re.compile(r"\n(?= *= [^=\n].* = *$)", re.MULTILINE)  # of an article; those of sections have more signs


def local_task(name: Any, folder: Path) -> dict[str, Any]:
    if not isinstance(name, str) or name not in TASKS:
        raise ValueError(f"--data-dir serves {', '.join(TASKS)}, not {name}; run that one without it")
    definition, patterns = TASKS[name]
    files = {split: data_file(folder, pattern) for split, pattern in patterns.items()}
    splits = {split: datasets.Dataset.from_list(_rows(path, FIELDS[name])) for split, path in files.items()}
    config = task_definition(Path(lm_eval.tasks.__file__).parent / definition)
    absent = {key: None for key in ("training_split", "validation_split") if config.get(key) not in splits}
    return config | absent | {"custom_dataset": lambda **_: datasets.DatasetDict(splits)}


def data_file(folder: Path, pattern: str) -> Path:
    found = sorted(folder.glob(pattern))
    if len(found) != 1:
        raise FileNotFoundError(f"expected one file like {folder / pattern}, and found {len(found)}")
    return found[0]


def _rows(path: Path, fields: tuple[str, ...]) -> list[dict[str, str]]:
    text = read_text(path, MAX_DATA_FILE)
    if path.suffix == ".raw":
        rows = [{"page": page} for page in TITLE.split(text) if page.strip()]
    else:
        rows = [_row(record, fields, place) for place, record in json_lines(io.StringIO(text), path)]
    if not rows:
        raise ValueError(f"{path} is empty")
    return rows


def _row(record: Any, fields: tuple[str, ...], place: str) -> dict[str, str]:
    """The harness would put the word "None" into the prompt for a missing field, and score that."""
    for field in fields:
        value = record.get(field) if isinstance(record, dict) else None
        if not isinstance(value, str) or not value.strip():
            raise ValueError(f'{place} needs text under "{field}"')
    return {field: record[field] for field in fields}
