"""Builds the CUDA kernels when nvcc is at hand, and the CPU's when a C++ compiler is.

docs/install.md describes the environment variables read here.
"""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from setuptools import Extension, setup

ROOT = Path(__file__).parent.resolve()
GENERATED, CPU_SOURCES = Path("build", "instances"), Path("csrc", "cpu")
# For each choice of QLINEAR_ARCHS: (PTX, machine code) for sources without FP8 instructions, and for those with.
# Code that is PTX serves newer GPUs, which compile it on first use.
ARCHITECTURES = {
    "80": (("80", "sm_80,compute_80"), ("80", "sm_80,compute_80")),
    "89": (("80", "sm_80,compute_80"), ("89", "sm_89,compute_89")),
    "90a": (("90a", "sm_90a"), ("90a", "sm_90a")),
    "120": (("80", "sm_120"), ("89", "sm_120")),
}
OUTPUTS = {"bf16": "kBFloat16", "fp16": "kFloat16", "float": "kFloat32"}  # C++ types, and their DType
OLDEST_CUDA, OLDEST_CUDA_FOR_120 = (12, 5), (12, 8)
STABLE_ABI = "0x020a000000000000"  # torch 2.10

Targets = tuple[tuple[str, str], ...]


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


def usable_architectures(toolkit: Path) -> list[str]:
    banner = subprocess.check_output([toolkit / "bin" / "nvcc", "--version"], text=True)
    release = re.search(r"release (\d+)\.(\d+)", banner)
    version = (int(release[1]), int(release[2])) if release else OLDEST_CUDA
    if version < OLDEST_CUDA:
        sys.exit(
            f"qlinear: {toolkit} is CUDA {version[0]}.{version[1]}, but the kernels need {OLDEST_CUDA[0]}."
            f"{OLDEST_CUDA[1]} or later. Point CUDA_HOME at a newer toolkit, or set QLINEAR_ARCHS=none to install for "
            "the CPU alone."
        )
    return [name for name in ARCHITECTURES if name != "120" or version >= OLDEST_CUDA_FOR_120]


def targets_of(architectures: Iterable[str], has_fp8_code: bool) -> Targets:
    return tuple(sorted({ARCHITECTURES[name][has_fp8_code] for name in architectures}))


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


def generate_instances(architectures: list[str]) -> dict[Path, Targets]:
    """Sources, and the targets of each. One per family and kind of codes, so that they compile in parallel."""
    package = sys.modules["qlinear"] = ModuleType("qlinear")  # whose own __init__ needs its run-time dependencies
    package.__path__ = [str(ROOT / "qlinear")]
    from qlinear.kernels.families import FAMILIES
    from qlinear.kernels.instances import CODES, INSTANCES

    GENERATED.mkdir(parents=True, exist_ok=True)
    texts: dict[Path, str] = {}
    targets: dict[Path, Targets] = {}
    for instance in INSTANCES:
        family, codes = FAMILIES[instance.family], instance.codes
        path = GENERATED / f"{instance.family}_{codes}.cu"
        served = (name for name in architectures if name.replace("120", "89") in family.architectures)
        targets[path] = targets_of(served, family.has_fp8_code)
        texts.setdefault(path, f'#include "common/plan.h"\n#include "{family.header}"\n\nusing namespace qlinear;\n')
        sizes = ", ".join(str(size) for size in (instance.channels, instance.tokens, max(instance.warps)) if size)
        serves_scaled_mm = codes == "PlainE4m3" and family.skeleton.persistent  # which alone writes float32
        for output in OUTPUTS if serves_scaled_mm else ("bf16", "fp16"):
            signature = f"{{DType::k{CODES[codes][0].capitalize()}, {codes}::kTiled, DType::{OUTPUTS[output]}}}"
            entry = f"{family.skeleton.namespace}::{instance.family}<{output}, {codes}, {sizes}>()"
            texts[path] += (
                f'static const Registration {instance.name}_{output}("{instance.name}", {signature}, {entry});\n'
            )
    for path, text in texts.items():
        if not path.exists() or path.read_text() != text:  # an untouched file is not compiled again
            path.write_text(text)
    return {path: names for path, names in targets.items() if names}


def build_command(targets: dict[Path, Targets]) -> type:
    import torch
    from torch.utils.cpp_extension import BuildExtension

    class BuildByArchitecture(BuildExtension):
        """setuptools gives all the sources of an extension the same flags, so they are compiled in groups."""

        def build_extension(self, extension: Extension) -> None:
            if extension.optional:  # the CPU's
                return super().build_extension(extension)
            if torch.version.cuda is None:  # such a torch does not let ninja follow a kernel's headers
                edited = max(path.stat().st_mtime for path in Path("csrc").rglob("*.*h"))
                for stale in (path for path in Path(self.build_temp).rglob("*.o") if path.stat().st_mtime < edited):
                    stale.unlink()
            compile_together = self.compiler.compile

            def compile_in_groups(sources: list[str], output_dir: str, extra_postargs: Any, **rest: Any) -> list[str]:
                objects = []
                for group in sorted(set(targets.values())):
                    flags = [f"-gencode=arch=compute_{ptx},code=[{code}]" for ptx, code in group]
                    folder = "-".join(f"{ptx}_{code.partition(',')[0]}" for ptx, code in group)
                    objects += compile_together(
                        [source for source in sources if targets[Path(source)] == group],
                        output_dir=str(Path(output_dir, folder)),  # ninja keeps one log in each folder
                        extra_postargs=extra_postargs | {"nvcc": [*extra_postargs["nvcc"], *flags]},
                        **rest,
                    )
                return objects

            self.compiler.compile = compile_in_groups  # type: ignore[method-assign, assignment]
            super().build_extension(extension)

    return BuildByArchitecture


def kernel_extension(toolkit: Path, sources: list[Path]) -> Extension:
    from torch.utils import cpp_extension

    defines = [f"-DTORCH_TARGET_VERSION={STABLE_ABI}", "-DUSE_CUDA", "-DNDEBUG"]
    # cpp_extension disables the half-precision conversions, for the sake of ATen headers that we never include.
    conversions = ["-U__CUDA_NO_HALF_CONVERSIONS__", "-U__CUDA_NO_BFLOAT16_CONVERSIONS__"]
    hidden = "-fvisibility=hidden"
    nvcc_flags = ["-O3", "-std=c++17", "-Xptxas=-v", "-Xfatbin=-compress-all", f"-Xcompiler={hidden}"]
    return Extension(
        "qlinear.kernels._library",
        [str(path) for path in sources],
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
            "nvcc": [*nvcc_flags, *defines, *conversions],
        },
        py_limited_api=True,
    )


def cpu_extension() -> Extension:
    from torch.utils import cpp_extension

    # GCC fuses no multiply-add in standard C++ unless asked, and vectorizes no comparison of floats that might trap.
    floats = ["-ffp-contract=fast", "-fno-trapping-math"]
    flags = ["-O3", "-g0", "-std=c++17", "-fvisibility=hidden", "-Wno-psabi", *floats]
    return Extension(
        "qlinear.kernels._cpu",
        sorted(str(path) for path in CPU_SOURCES.glob("*.cpp")),
        depends=["csrc/common/types.h", *(str(path) for path in CPU_SOURCES.glob("*.h"))],
        language="c++",
        include_dirs=[str(ROOT / "csrc"), *cpp_extension.include_paths()],
        library_dirs=cpp_extension.library_paths(),
        libraries=["torch_cpu"],
        extra_compile_args=[*flags, f"-DTORCH_TARGET_VERSION={STABLE_ABI}"],
        extra_link_args=["-s"],
        py_limited_api=True,
        optional=True,
    )


def gpu_build() -> dict[str, Any]:
    asked = os.environ["QLINEAR_ARCHS"].split(",") if "QLINEAR_ARCHS" in os.environ else []
    if asked == ["none"]:
        return {}
    if not set(asked) <= set(ARCHITECTURES):
        sys.exit(f"qlinear: QLINEAR_ARCHS takes 'none' or a comma-separated choice of {', '.join(ARCHITECTURES)}.")
    toolkit = find_toolkit()
    if toolkit is None:
        print(
            "qlinear: nvcc was not found, so this build has no GPU kernels and runs on the CPU only.", file=sys.stderr
        )
        return {}
    usable = usable_architectures(toolkit)
    if not set(asked) <= set(usable):
        sys.exit("qlinear: QLINEAR_ARCHS=120 needs CUDA 12.8 or later. With 89 instead, such a GPU compiles PTX.")
    architectures = asked or usable

    from torch.utils import cpp_extension

    # Under build isolation pip picks a torch of its own, which may be CPU-only or for another CUDA version.
    # Neither matters here (see kernel_extension), but cpp_extension would refuse both.
    cpp_extension.CUDA_HOME = str(toolkit)
    cpp_extension._check_cuda_version = lambda *_: None  # type: ignore[assignment]
    common = (path for path in Path("csrc").rglob("*") if path.suffix in (".cu", ".cpp") and path.parent != CPU_SOURCES)
    targets = generate_instances(architectures) | dict.fromkeys(common, targets_of(architectures, has_fp8_code=True))
    return {
        "ext_modules": [kernel_extension(toolkit, list(targets))],
        "cmdclass": {"build_ext": build_command(targets)},
    }


build = gpu_build()
build["ext_modules"] = [cpu_extension(), *build.get("ext_modules", ())]
setup(**build, options={"bdist_wheel": {"py_limited_api": "cp310"}})
