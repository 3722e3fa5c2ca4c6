"""What the cost models share."""

from collections.abc import Mapping

TERMS = ("start", "step", "unit", "octet")  # of a family's row of constants


def named_terms(rows: Mapping[str, tuple[float, ...]]) -> dict[str, float]:
    """Such as "stream_start", which is how the fit takes them."""
    return {f"{prefix}_{term}": cost for prefix, row in rows.items() for term, cost in zip(TERMS, row, strict=True)}


def overlapped(*times: float, sharpness: float) -> float:
    """Of concurrent activities: their sum at a sharpness of 1, and nearer the longest as it grows."""
    return sum(time**sharpness for time in times) ** (1 / sharpness)  # type: ignore[no-any-return]
