import pytest

from qlinear.acceleration import buffers
from qlinear.acceleration.programs import Programs
from qlinear.acceleration.replay import Replay, Step


def counted(monkeypatch, owner, name):
    calls, method = [], getattr(owner, name)

    def counting(*arguments):
        result = method(*arguments)
        calls.append(None)
        return result

    monkeypatch.setattr(owner, name, counting)
    return calls


@pytest.fixture
def steps(monkeypatch):
    """The calls that took the path of graphs."""
    return counted(monkeypatch, Replay, "step")


@pytest.fixture
def captures(monkeypatch):
    """The steps that were built, each of which captures a graph on a GPU."""
    return counted(monkeypatch, Step, "__init__")


@pytest.fixture
def recordings(monkeypatch):
    return counted(monkeypatch, Programs, "_record")


@pytest.fixture
def early_starts(monkeypatch):
    return counted(monkeypatch, Step, "advance")


@pytest.fixture
def short_spans(monkeypatch):
    """So that a few tokens outgrow the buffers, and move a window's."""
    monkeypatch.setattr(buffers, "SHORTEST_SPAN", 8)
