"""Tells users a thing once, however many layers it concerns."""

import warnings

NAMES_SHOWN, FILES_SHOWN = 3, 50


class Notices(dict[str, list[str]]):
    """From a message to the layers or tensors that it is about."""

    def add(self, message: str, name: str) -> None:
        self.setdefault(message, []).append(name)

    def lines(self) -> list[str]:
        return [message + some_of(names) for message, names in self.items()]

    def warn(self) -> None:
        for line in self.lines():
            warnings.warn(f"qlinear: {line}", stacklevel=2)


def some_of(names: list[str], shown: int = NAMES_SHOWN) -> str:
    more = f" and {len(names) - shown} more" if len(names) > shown else ""
    return f": {', '.join(names[:shown])}{more}" if names else ""


def left_behind(files: list[str]) -> str:
    return f"Not copied, as the model does not need them{some_of(files, FILES_SHOWN)}"


def table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
