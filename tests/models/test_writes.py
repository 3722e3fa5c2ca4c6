import textwrap

import pytest
import torch
import transformers
from torch import nn

from qlinear.models import writes
from qlinear.models.writes import written_layers
from tiny_checkpoints import float_model

SOURCE = """
import torch
from torch import nn
from torch.nn.init import zeros_

def clip(weight):
    weight.clamp_(-1, 1)

def clip_all(module):
    if isinstance(module, nn.Linear):
        clip(module.weight)
    for child in module.children():
        clip_all(child)

def logged(function):
    def wrapper(self, x):
        return function(self, x)
    return wrapper

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(2, 2), nn.Linear(2, 2)

    def shrink(self):
        self.down.weight.mul_(0.5)

    def forward(self, x, other=None):
        if other is not None:
            other.weight.zero_()
        return self.down(self.up(x))

class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.norm = nn.Linear(2, 2), nn.Linear(2, 2), nn.LayerNorm(2)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.heads = nn.ModuleDict(dict(one=nn.Linear(2, 2), two=nn.Linear(2, 2)))
        self.reset_parameters()

    def reset_parameters(self):
        nn.init.zeros_(self.b.weight)

    @property
    def first(self):
        return self.a

    @property
    def clipped(self):
        return self.a.weight.data.clamp_(-1, 1)

    @staticmethod
    def erase(layer):
        layer.weight.zero_()

    def again(self):
        self.again()

class Model(Base):
    @logged
    def forward(self, x):
{}
        return self.b(self.a(x))
"""
A, DOWNS = {"a"}, {"blocks.0.down", "blocks.1.down"}

PLAIN_CASES = {  # which are found without source too
    "self.a.weight.clamp_(-1, 1)": A,
    "if self.training:\n    with torch.no_grad():\n        self.a.weight.data.mul_(2)": A,
    "self.a.weight.data = x": A,
    "self.a.weight = nn.Parameter(x)": A,
    "self.a.weight[0] = 1": A,
    "self.a.weight.data[:, :1] = 1": A,
    "self.a.weight.data *= 2": A,
    "self.a.weight.t()[0].zero_()": A,
    "torch.nn.init.normal_(self.a.weight)": A,
    "zeros_(self.a.weight)": A,
    "torch.mul(x, 2, out=self.a.weight.data)": A,
    "self.first.weight.zero_()": A,
    "x = x @ self.clipped": A,
    "self.reset_parameters()": {"b"},
    "for block in self.blocks:\n    block.down.weight.div_(2)": DOWNS,
    "for block in self.blocks:\n    block.shrink()": DOWNS,
    "x = x @ self.a.weight.T.to(self.b.weight.dtype)": set(),
    "self.again()": set(),
}
CASES = PLAIN_CASES | {
    "w = self.a.weight.detach()\nw += 1": A,
    "layer, other = self.a, self.b\nlayer.weight.zero_()": A,
    "w = self.a.weight\nif self.training:\n    w = w.clone()\nw.zero_()": A,
    "for layer in (self.a, self.b):\n    layer.weight.zero_()": {"a", "b"},
    "for name in ['a']:\n    getattr(self, name).weight.zero_()": A,
    "setattr(self.a, 'weight', x)": A,
    "nn.init.normal_(tensor=self.a.weight)": A,
    "torch._foreach_mul_([block.down.weight for block in self.blocks], 2)": DOWNS,
    "clip(self.a.weight)": A,
    "clip_all(self.blocks[0])": {"blocks.0.up", "blocks.0.down"},
    "self.erase(layer=self.a)": A,
    "super().reset_parameters()": {"b"},
    "self.blocks[0](x, self.a)": A,
    "def erase():\n    self.a.weight.zero_()\nerase()": A,
    "self.blocks[-1].up.weight.zero_()": {"blocks.1.up"},
    "self.heads['two'].weight.zero_()": {"heads.two"},
    "for i in range(2):\n    self.blocks[i].down.weight.zero_()": DOWNS,
    "for i, (block, _) in enumerate(zip(self.blocks, self.heads.values())):\n    block.down.weight.zero_()": DOWNS,
    "for name, head in self.heads.items():\n    head.weight.zero_()": {"heads.one", "heads.two"},
    "for p in self.a.parameters():\n    p.data.zero_()": A,
    "self.heads.apply(lambda m: m.weight.zero_() if hasattr(m, 'weight') else None)": {"heads.one", "heads.two"},
    "for m in self.modules():\n    if isinstance(m, nn.LayerNorm):\n        m.weight.zero_()": {"norm"},
    "w = self.a.weight\nw = w.clone()\nw.mul_(2)": set(),
    "(self.a.weight * 2).clamp_(0)": set(),
    "x += self.a.weight\nx.copy_(self.a.weight)\nx[0] = self.a.weight[0]": set(),
    "torch.mul(self.a.weight, 2, out=x)": set(),
    "self.a.weight.requires_grad_(False)\nself.a.bias.zero_()\nself.a.weight.grad.zero_()": set(),
    "self.kept = self.a.weight\nself.kept = x": set(),
    "weights = [self.a.weight]\nweights += [x]\nweights[0] = x": set(),
}


def build(statements, path=None):
    source, scope = SOURCE.format(textwrap.indent(statements, " " * 8)), {"__name__": "made_up"}
    if path:
        path.write_text(source)
    exec(compile(source, str(path or "<nowhere>"), "exec"), scope)
    with torch.device("meta"):
        return scope["Model"]()


@pytest.mark.parametrize("statements", CASES)
def test_writes_are_found_and_reads_are_not(statements, tmp_path):
    assert written_layers(build(statements, tmp_path / "model.py")) == CASES[statements]


@pytest.mark.parametrize("statements", PLAIN_CASES)
def test_a_class_without_source(statements):
    assert written_layers(build(statements)) == PLAIN_CASES[statements]


def test_every_name_of_every_instance_is_given(tmp_path):
    one = build("self.a.weight.zero_()", tmp_path / "model.py")
    model = nn.ModuleDict({"one": one, "two": type(one)(), "shared": one.a, "other": nn.Linear(2, 2)})
    assert written_layers(model) == {"one.a", "two.a", "shared"}


def test_modules_that_are_alike_are_read_once(tmp_path, monkeypatch):
    one = build("self.a.weight.zero_()", tmp_path / "model.py")
    readers, start = [], writes.Reader.__init__
    monkeypatch.setattr(writes.Reader, "__init__", lambda self: readers.append(None) or start(self))
    assert len(written_layers(nn.ModuleList(type(one)() for _ in range(50)))) == 50
    assert len(readers) < 10


@pytest.mark.parametrize(
    ("kind", "written"),
    [
        ("rwkv", ("attention.output", "feed_forward.value")),
        ("gemma3n_text", ("altup.prediction_coefs",)),
    ],
)
def test_transformers_models_that_write(kind, written):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind))
    assert written_layers(model) == {name for name, _ in model.named_modules() if name.endswith(written)} != set()


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_ordinary_models_write_nothing(kind):
    assert written_layers(float_model(kind)) == set()
