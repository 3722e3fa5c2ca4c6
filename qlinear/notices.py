"""Tells users a thing once, however many layers it concerns."""

import warnings

NAMES_SHOWN = 3


class Notices(dict[str, list[str]]):
    """From a message to the layers or tensors that it is about."""

    def add(self, message: str, name: str) -> None:
        self.setdefault(message, []).append(name)

    def lines(self) -> list[str]:
        return [message + some_of(names) for message, names in self.items()]

    def warn(self) -> None:
        for line in self.lines():
            warnings.warn(f"qlinear: {line}", stacklevel=2)


def some_of(names: list[str]) -> str:
    more = f" and {len(names) - NAMES_SHOWN} more" if len(names) > NAMES_SHOWN else ""
    return f": {', '.join(names[:NAMES_SHOWN])}{more}" if names else ""


def table(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
