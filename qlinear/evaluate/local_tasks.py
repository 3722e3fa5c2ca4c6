"""lm-eval's stock tasks, with their prompts and metrics, on local copies of their data."""

import json
import re
from pathlib import Path
from typing import Any

import datasets
import lm_eval.tasks
from lm_eval.tasks._yaml_loader import load_yaml

TASKS = {  # name: (the stock definition, the files of each split)
    "gsm8k": ("gsm8k/gsm8k.yaml", {"test": "gsm8k*/test*.jsonl", "train": "gsm8k*/train*.jsonl"}),
    "lambada_openai": ("lambada/lambada_openai.yaml", {"test": "lambada*/*test*.jsonl"}),
    "wikitext": ("wikitext/wikitext.yaml", {"test": "wikitext*/wiki.test.raw"}),
}
TITLE = re.compile(r"\n(?= *= [^=\n].* = *$)", re.MULTILINE)  # of an article; those of sections have more signs


def local_task(name: Any, folder: Path) -> dict[str, Any]:
    if not isinstance(name, str) or name not in TASKS:
        raise ValueError(f"--data-dir serves {', '.join(TASKS)}, not {name}; run that one without it")
    definition, patterns = TASKS[name]
    splits = {split: datasets.Dataset.from_list(_rows(data_file(folder, one))) for split, one in patterns.items()}
    config: dict[str, Any] = load_yaml(Path(lm_eval.tasks.__file__).parent / definition, resolve_func=True)
    absent = {key: None for key in ("training_split", "validation_split") if config.get(key) not in splits}
    return config | absent | {"custom_dataset": lambda **_: datasets.DatasetDict(splits)}


def data_file(folder: Path, pattern: str) -> Path:
    found = sorted(folder.glob(pattern))
    if len(found) != 1:
        raise FileNotFoundError(f"expected one file like {folder / pattern}, and found {len(found)}")
    return found[0]


def _rows(path: Path) -> list[dict[str, Any]]:
    text = path.read_text(encoding="utf-8-sig")
    if path.suffix == ".raw":
        rows = [{"page": page} for page in TITLE.split(text) if page.strip()]
    else:
        try:
            rows = [json.loads(line) for line in text.split("\n") if line.strip()]
        except json.JSONDecodeError as error:
            raise ValueError(f"{path} has a line that is not JSON: {error.doc[:80]}") from None
    if not rows:
        raise ValueError(f"{path} is empty")
    return rows
