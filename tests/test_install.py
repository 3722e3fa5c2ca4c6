"""What `import qlinear` needs. test_layer.py has the errors for kernels that are missing or do not load."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import qlinear
from qlinear.kernels import ops

PACKAGE = Path(qlinear.__file__).parent


def test_it_works_without_a_gpu_a_compiler_kernels_or_optional_packages(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "qlinear", ignore=shutil.ignore_patterns("*.so", "quant_configs"))
    shutil.copytree(Path(__file__).parents[1] / "quant_configs", tmp_path / "quant_configs")
    script = """
import os, sys
sys.modules.update(dict.fromkeys(["transformers", "accelerate", "peft", "lm_eval", "safetensors"]))
import torch, qlinear
assert qlinear.__file__.startswith(os.getcwd()) and not torch.cuda.is_available()
model = torch.nn.Sequential(torch.nn.Linear(200, 72))
qlinear.quantize_model(model)
help(qlinear)
print(list(model(torch.ones(3, 200)).shape))
try:
    qlinear.from_pretrained
except ImportError as error:
    print(error)
"""
    bare = os.environ | {"PATH": "", "CUDA_HOME": "", "CUDA_VISIBLE_DEVICES": ""}
    shown = subprocess.check_output([sys.executable, "-c", script], text=True, cwd=tmp_path, env=bare)
    assert "[3, 72]" in shown and "scaled_mm(" in shown and "[transformers] extra" in shown


@pytest.mark.skipif(not ops.LIBRARY.exists() or not shutil.which("nm"), reason="needs the built kernels, and nm")
def test_the_kernels_use_only_the_part_of_torch_that_its_releases_keep():
    imported = subprocess.check_output(["nm", "--dynamic", "--undefined-only", "--demangle", ops.LIBRARY], text=True)
    assert "aoti_torch_" in imported
    assert not [
        line for line in imported.splitlines() if any(f" {space}::" in line for space in ("at", "c10", "torch"))
    ]
