"""Builds the CUDA kernels when nvcc is at hand, and the plain Python package when it is not.

docs/install.md describes the environment variables read here.
"""

import importlib.util
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from setuptools import Extension, setup

ROOT = Path(__file__).parent.resolve()
GENERATED = Path("build", "instances")
ARCHITECTURES = {
    "80": "-gencode=arch=compute_80,code=[sm_80,compute_80]",  # with PTX, which newer GPUs compile on first use
    "90a": "-gencode=arch=compute_90a,code=sm_90a",
}
OLDEST_CUDA = (12, 5)
STABLE_ABI = "0x020a000000000000"  # torch 2.10


def find_toolkit() -> Path | None:
    """Ask nvcc where it lives, since the one on PATH may be a wrapper script or a link."""
    if home := os.environ.get("CUDA_HOME"):
        if not Path(home, "bin", "nvcc").exists():
            sys.exit(f"qlinear: CUDA_HOME is {home}, which has no bin/nvcc. Correct it, or unset it.")
        return Path(home)
    nvcc = shutil.which("nvcc") or shutil.which("nvcc", path="/usr/local/cuda/bin")
    if nvcc is None:
        return None
    steps = subprocess.run([nvcc, "--dryrun", "-E", "-x", "cu", os.devnull], capture_output=True, text=True).stderr
    here = re.search(r"_HERE_=(.+)", steps)
    return (Path(here[1]) if here else Path(nvcc).resolve().parent).parent


def check_toolkit(toolkit: Path) -> None:
    banner = subprocess.check_output([toolkit / "bin" / "nvcc", "--version"], text=True)
    release = re.search(r"release (\d+)\.(\d+)", banner)
    if release and (int(release[1]), int(release[2])) < OLDEST_CUDA:
        sys.exit(
            f"qlinear: {toolkit} is CUDA {release[0]}, but the kernels need {OLDEST_CUDA[0]}.{OLDEST_CUDA[1]} or "
            "later. Point CUDA_HOME at a newer toolkit, or set QLINEAR_ARCHS=none to install without kernels."
        )


def find_cutlass() -> Path:
    if override := os.environ.get("CUTLASS_DIR"):
        source = Path(override)
    elif (wheel := importlib.util.find_spec("cutlass_library")) and wheel.origin:
        source = Path(wheel.origin).parent / "source"
    else:
        sys.exit("qlinear: CUTLASS is missing. Run `pip install nvidia-cutlass`, or set CUTLASS_DIR to a checkout.")
    if not (source / "include" / "cute").is_dir():
        sys.exit(f"qlinear: {source} has no include/cute. CUTLASS_DIR must name the root of a CUTLASS checkout.")
    return source.resolve() / "include"


def generate_instances(hopper: bool) -> list[Path]:
    """One source file per family and kind of codes, so that they compile in parallel."""
    listing = runpy.run_path(str(ROOT / "qlinear" / "kernels" / "instances.py"))
    GENERATED.mkdir(parents=True, exist_ok=True)
    sources: dict[Path, str] = {}
    for instance in listing["INSTANCES"]:
        if hopper or instance.streams:
            path = GENERATED / f"{instance.family}_{instance.codes}.cu"
            header = listing["HEADERS"][instance.family]
            head = f'#include "common/plan.h"\n#include "{header}"\n\nusing namespace qlinear;\n'
            sources[path] = sources.get(path, head) + "".join(
                f"{instance.registration(out)}\n" for out in instance.outputs
            )
    for path, text in sources.items():
        if not path.exists() or path.read_text() != text:  # an untouched file is not compiled again
            path.write_text(text)
    return list(sources)


def kernel_extension(toolkit: Path, architectures: list[str]) -> Extension:
    from torch.utils import cpp_extension

    gencode = [ARCHITECTURES[name] for name in architectures]
    sources = [*generate_instances("90a" in architectures), *Path("csrc").rglob("*.c[up]*")]
    defines = [f"-DTORCH_TARGET_VERSION={STABLE_ABI}", "-DUSE_CUDA", "-DNDEBUG"]
    # cpp_extension disables the half-precision conversions, for the sake of ATen headers that we never include.
    conversions = ["-U__CUDA_NO_HALF_CONVERSIONS__", "-U__CUDA_NO_BFLOAT16_CONVERSIONS__"]
    hidden = "-fvisibility=hidden"
    nvcc_flags = ["-O3", "-std=c++17", "-Xptxas=-v", "-Xfatbin=-compress-all", f"-Xcompiler={hidden}"]
    return Extension(
        "qlinear.kernels._library",
        [str(path) for path in sources if path.suffix != ".cuh"],
        depends=[str(path) for path in Path("csrc").rglob("*.*")],
        language="c++",
        include_dirs=[
            str(ROOT / "csrc"),
            str(find_cutlass()),
            str(toolkit / "include"),
            str(toolkit / "include" / "cccl"),  # where CUDA 13 keeps libcu++, which only nvcc knows
            *cpp_extension.include_paths(),
        ],
        library_dirs=[*cpp_extension.library_paths(), str(toolkit / "lib64"), str(toolkit / "lib")],
        # A static CUDA runtime and the stable ABI leave no tie to the torch that happens to run the build.
        # libtorch stays on the list because it brings in libtorch_cuda wherever there is one.
        libraries=["torch", "torch_cpu", "cudart_static", "dl", "rt"],
        extra_link_args=["-Wl,--no-as-needed,-ltorch", "-Wl,--exclude-libs,ALL", "-s"],
        extra_compile_args={  # type: ignore[arg-type]
            "cxx": ["-O2", "-g0", "-Wno-deprecated-declarations", hidden, *defines],  # CUTLASS names old CUDA types
            "nvcc": [*nvcc_flags, *defines, *conversions, *gencode],
        },
        py_limited_api=True,
    )


def kernel_build() -> dict[str, Any]:
    architectures = os.environ.get("QLINEAR_ARCHS", ",".join(ARCHITECTURES)).split(",")
    if architectures == ["none"]:
        return {}
    if not set(architectures) <= set(ARCHITECTURES):
        sys.exit(f"qlinear: QLINEAR_ARCHS takes 'none' or a comma-separated choice of {', '.join(ARCHITECTURES)}.")
    toolkit = find_toolkit()
    if toolkit is None:
        print(
            "qlinear: nvcc was not found, so this build has no GPU kernels and runs on the CPU only.", file=sys.stderr
        )
        return {}
    check_toolkit(toolkit)

    from torch.utils import cpp_extension

    # Under build isolation pip picks a torch of its own, which may be CPU-only or for another CUDA version.
    # Neither matters here (see kernel_extension), but cpp_extension would refuse both.
    cpp_extension.CUDA_HOME = str(toolkit)
    cpp_extension._check_cuda_version = lambda *_: None  # type: ignore[assignment]
    return {
        "ext_modules": [kernel_extension(toolkit, architectures)],
        "cmdclass": {"build_ext": cpp_extension.BuildExtension},
        "options": {"bdist_wheel": {"py_limited_api": "cp310"}},
    }


setup(**kernel_build())
