"""Loading and saving transformers models. `import qlinear` does not import transformers."""

import importlib.util

OLDEST_TRANSFORMERS = (5, 17)


def require_transformers() -> None:
    if importlib.util.find_spec("transformers") is None or not transformers_is_recent():
        oldest = ".".join(map(str, OLDEST_TRANSFORMERS))
        raise ImportError(f"this needs transformers {oldest} or later. Install it, or qlinear's [transformers] extra")


def transformers_is_recent() -> bool:
    version = importlib.import_module("transformers").__version__
    return tuple(int(part) for part in version.split(".")[:2]) >= OLDEST_TRANSFORMERS
