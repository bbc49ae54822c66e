"""Builds the kernels with nvcc and ninja, as a pybind11 module that does not link libtorch."""

import re
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
CSRC = ROOT / "csrc"
# Outside the package, so that a process started in the checkout finds the installed kernels too.
MODULE = "_lionk_cuda"
HAS_KERNELS = sys.platform == "linux"
SYSTEM_NVCC = shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
PIP_TOOLKIT = "cuda-toolkit[nvcc,cccl]==13.0.3"
OLDEST_NVCC = (12, 5)  # cudaGetDriverEntryPointByVersion

# sm_86 and sm_89 run the sm_80 code; later GPUs compile the PTX.
PORTABLE = ["arch=compute_80,code=[sm_80,compute_80]", "arch=compute_90,code=sm_90"]
HOPPER = ["arch=compute_90a,code=sm_90a"]


def find_nvcc() -> list[str]:
    """The user's compiler suits their driver, so it comes before the one from pip."""
    if SYSTEM_NVCC:
        banner = subprocess.check_output([SYSTEM_NVCC, "--version"], text=True)
        major, minor = re.findall(r"release (\d+)\.(\d+)", banner)[0]
        if (int(major), int(minor)) < OLDEST_NVCC:
            raise RuntimeError(
                f"{SYSTEM_NVCC} is CUDA {major}.{minor}; lionk_cuda needs 12.5 or later. "
                "Put a newer nvcc first on PATH."
            )
        return [SYSTEM_NVCC]
    files = metadata.files("nvidia-cuda-nvcc") or []
    nvcc = next(Path(file.locate()) for file in files if file.name == "nvcc")
    return [str(nvcc), f"-L{nvcc.parents[1] / 'lib'}"]


class BuildKernels(build_ext):
    def build_extension(self, ext: Extension) -> None:
        import pybind11

        source_hash = runpy.run_path(str(ROOT / "lionk_cuda" / "source_hash.py"))["source_hash"]
        nvcc = shlex.join(find_nvcc())
        flags = ["-std=c++17", "-O3", "-Xcompiler=-fPIC,-fvisibility=hidden", f"-I{CSRC}"]
        python = [f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"]
        identity = [f"-DLIONK_MODULE={MODULE}", f'-DLIONK_SOURCE_HASH="{source_hash(CSRC)}"']
        lines = [
            "rule compile",
            f"  command = {nvcc} {shlex.join(flags)} $extra -MD -MF $out.d -c $in -o $out",
            "  depfile = $out.d",
            "rule link",
            f"  command = {nvcc} -shared -cudart=static -gencode={HOPPER[0]} $in -o $out",
        ]
        objects = []
        for source in map(Path, ext.sources):
            targets = HOPPER if source.name.startswith("sm90_") else PORTABLE
            if source.suffix == ".cu":
                extra = ["-lineinfo", *(f"-gencode={target}" for target in targets)]
            else:
                extra = ["-x", "cu", "-gencode=arch=compute_80,code=sm_80", *python]
                extra += identity if source.name == "module.cpp" else []
            objects.append(f"{source.stem}.o")
            escaped = re.sub(r"([$ :])", r"$\1", str(ROOT / source))
            lines += [f"build {objects[-1]}: compile {escaped}", f"  extra = {shlex.join(extra)}"]
        lines.append(f"build module.so: link {' '.join(objects)}")

        build = Path(self.build_temp)
        build.mkdir(parents=True, exist_ok=True)
        (build / "build.ninja").write_text("\n".join(lines) + "\n")
        subprocess.run(["ninja", "-C", str(build)], check=True)
        target = Path(self.get_ext_fullpath(ext.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(build / "module.so", target)


sources = [
    str(path.relative_to(ROOT)) for suffix in ("cu", "cpp") for path in CSRC.rglob(f"*.{suffix}")
]
setup(
    ext_modules=[Extension(MODULE, sorted(sources))] if HAS_KERNELS else [],
    cmdclass={"build_ext": BuildKernels},
    setup_requires=[PIP_TOOLKIT] if HAS_KERNELS and not SYSTEM_NVCC else [],
)
