import pytest

from qlinear.acceleration.replay import Replay, Step


@pytest.fixture
def steps(monkeypatch):
    """The calls that took the path of graphs."""
    calls, step = [], Replay.step
    monkeypatch.setattr(Replay, "step", lambda *arguments: calls.append(None) or step(*arguments))
    return calls


@pytest.fixture
def captures(monkeypatch):
    """The steps that were built, each of which captures a graph on a GPU."""
    calls, build = [], Step.__init__
    monkeypatch.setattr(Step, "__init__", lambda *arguments: calls.append(None) or build(*arguments))
    return calls
