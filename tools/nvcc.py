"""Chooses a CUDA compiler that suits the cards, the driver, glibc and the host's compiler.

As a script, it prints the choice for CMake.
"""

import importlib.util
import json
import os
import platform
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import machine

OLDEST_CUDA = 12  # The first with C++20.
PYPI_CUDA = 13  # PyPI has no earlier nvcc.
_TRIAL = "#include <cuda_bf16.h>\n#include <cmath>\n#include <span>\n__global__ void trial() {}\n"


def architectures() -> str:
    """In CMake's notation. A card gets machine code: a driver refuses a newer toolkit's PTX."""
    local = ";".join(f"{number}-real" for number in machine.nvidia_architectures())
    return os.environ.get("CUDAARCHS") or local or "90"


def _targets() -> list[str]:
    return re.findall(r"\d+[af]?", architectures())


def _host_compiler() -> str:
    return os.environ.get("CUDAHOSTCXX", "")


def _why_trial_fails(nvcc: str) -> str:
    """Only a compilation shows whether a toolkit's headers agree with the system's."""
    flags = [f"-gencode=arch=compute_{target},code=sm_{target}" for target in _targets()]
    flags += os.environ.get("CUDAFLAGS", "").split()
    if _host_compiler():
        flags.append(f"-ccbin={_host_compiler()}")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "trial.cu").write_text(_TRIAL)
        command = [
            nvcc,
            "-std=c++20",
            *flags,
            "-c",
            f"{folder}/trial.cu",
            "-o",
            f"{folder}/trial.o",
        ]
        done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode == 0:
        return ""
    complaint = re.search(r".*(error|fatal).*", done.stderr + done.stdout)
    return f"fails on a trial file: {complaint[0] if complaint else done.stderr}"


def why_unsuitable(nvcc: str) -> str:
    """Empty if this compiler can build kernels that load."""
    release = re.search(r"release ((\d+)\.\d+)", machine.output_of(nvcc, "--version"))
    if not release:
        return f"{nvcc} does not run as nvcc"
    name, major = f"{nvcc} (CUDA {release[1]})", int(release[2])
    if major < OLDEST_CUDA:
        return f"{name} lacks C++20"
    for_another_machine = os.environ.get("CUDACXX") and os.environ.get("CUDAARCHS")
    if not for_another_machine and major > (machine.driver_cuda() or major):
        return f"{name} is too new for the driver"
    problem = _why_trial_fails(nvcc)
    return problem and f"{name} {problem}"


def _system_compilers() -> list[str]:
    if chosen := os.environ.get("CUDACXX"):
        return [shutil.which(chosen) or chosen]
    home = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    return [*dict.fromkeys(filter(None, map(shutil.which, ("nvcc", f"{home}/bin/nvcc"))))]


def _pypi_compilers() -> list[str]:
    package = importlib.util.find_spec("nvidia")
    folders = (package and package.submodule_search_locations) or ()
    paths = (Path(folder, f"cu{PYPI_CUDA}/bin/nvcc") for folder in folders)
    return [str(path) for path in paths if path.exists()]


def _first_suitable(compilers: list[str]) -> tuple[str | None, list[str]]:
    """That compiler, and what is wrong with those before it."""
    problems: list[str] = []
    for nvcc in compilers:
        if not (problem := why_unsuitable(nvcc)):
            return nvcc, problems
        problems.append(problem)
    return None, problems


def _driver_runs_pypis() -> bool:
    return (machine.driver_cuda() or PYPI_CUDA) >= PYPI_CUDA


def _refusal(problems: list[str]) -> SystemExit:
    if not _driver_runs_pypis():
        cure = (
            f"This driver runs CUDA up to {machine.driver_cuda()}. Install a driver from 580 on; "
            "or, with one from 525 on, a CUDA 12 toolkit that supports the card and this system"
        )
    elif os.environ.get("CUDACXX"):
        cure = "Unset CUDACXX, and the build fetches a compiler"
    else:
        cure = (
            "Install a CUDA toolkit that supports the card and this system, or name a g++ that "
            "nvcc supports in CUDAHOSTCXX"
        )
    found = "".join(f"\n  {problem}" for problem in problems or ["none is installed"])
    return SystemExit(
        f"No nvcc suits this machine and the architectures {architectures()}:{found}\n"
        f"{cure}. JAXNORM_CUDA=OFF builds the CPU kernels alone."
    )


def _pypi_release() -> str:
    """13.0, with which the kernels are tuned and tested, unless the machine is too new for it."""
    glibc = tuple(map(int, re.findall(r"\d+", platform.libc_ver()[1])))
    gcc = re.match(r"\d+", machine.output_of(_host_compiler() or "gcc", "-dumpversion"))
    known = {75, 80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121}
    too_new = (
        glibc >= (2, 42)  # It declares rsqrt, in a way that CUDA's headers match from 13.2 on.
        or (gcc and int(gcc[0]) > 15)
        or not known.issuperset(int(target.rstrip("af")) for target in _targets())
    )
    return ">=13.2,<14" if too_new else "==13.0.*"


def requirements() -> list[str]:
    """What pip must fetch so that the build has a compiler."""
    nvcc, problems = _first_suitable(_system_compilers())
    if nvcc:
        return []
    if os.environ.get("CUDACXX") or not _driver_runs_pypis():
        raise _refusal(problems)
    return [f"cuda-toolkit[nvcc,cccl,cudart,crt,nvvm]{_pypi_release()}"]


def choose() -> dict[str, str]:
    from_pypi = _pypi_compilers()
    others = [] if os.environ.get("CUDACXX") else from_pypi
    nvcc, problems = _first_suitable(_system_compilers() + others)
    if not nvcc:
        raise _refusal(problems)
    # PyPI's toolkit keeps its libraries where nvcc does not look.
    libraries = str(Path(nvcc).parents[1] / "lib") if nvcc in from_pypi else ""
    return {"nvcc": nvcc, "libraries": libraries, "architectures": architectures()}


if __name__ == "__main__":
    print(json.dumps(choose()))
