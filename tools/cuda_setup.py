"""What this machine offers a CUDA build.

Run as a script, it prints that for CMake; with `--jax`, the JAX that suits the machine, for pip.
"""

import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

OLDEST_ARCHITECTURE = 75
OLDEST_NVCC = 12  # The first with C++20.


def _output(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return ""


def local_architectures() -> list[int]:
    """Those of the machine's cards that the kernels support, such as 90 for Hopper."""
    listed = _output("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
    found = {int(major + minor) for major, minor in re.findall(r"(\d+)\.(\d)", listed)}
    return sorted(number for number in found if number >= OLDEST_ARCHITECTURE)


def _driver_has_cuda_13() -> bool:
    driver = _output("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
    return not driver or int(driver.split(".")[0]) >= 580


def pypi_toolkit() -> str:
    """The requirement that brings nvcc."""
    if not _driver_has_cuda_13():
        raise SystemExit(
            "This NVIDIA driver is too old for PyPI's nvcc, which is CUDA 13. Install the CUDA 12 "
            "toolkit or a driver from 580 on, or set JAXNORM_CUDA=OFF for the CPU kernels alone."
        )
    return "cuda-toolkit[nvcc,cccl,cudart,crt,nvvm]==13.0.*"


def _jax_requirement() -> str:
    if not (local_architectures() and is_wanted()):
        return "jax"
    return "jax[cuda13]" if _driver_has_cuda_13() else "jax[cuda12]"


def is_wanted() -> bool:
    """Whether to build the CUDA kernels."""
    setting = os.environ.get("JAXNORM_CUDA", "").upper()
    if setting not in ("", "ON", "OFF"):
        raise SystemExit(f"JAXNORM_CUDA must be ON or OFF, not {os.environ['JAXNORM_CUDA']!r}")
    return setting == "ON" if setting else bool(local_architectures())


def system_nvcc() -> str | None:
    """The machine's own compiler, if it is new enough."""
    home = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    for nvcc in filter(None, (os.environ.get("CUDACXX"), shutil.which("nvcc"), f"{home}/bin/nvcc")):
        release = re.search(r"release (\d+)", _output(nvcc, "--version"))
        if release and int(release[1]) >= OLDEST_NVCC:
            return nvcc
    return None


def _installed_pypi_toolkit() -> Path | None:
    package = importlib.util.find_spec("nvidia")
    folders = (
        Path(folder, "cu13") for folder in (package and package.submodule_search_locations) or ()
    )
    return next((folder for folder in folders if (folder / "bin/nvcc").exists()), None)


def _describe() -> dict[str, object]:
    nvcc, libraries = system_nvcc(), ""
    if not nvcc and (toolkit := _installed_pypi_toolkit()):
        nvcc, libraries = str(toolkit / "bin/nvcc"), str(toolkit / "lib")
    architectures = ";".join(f"{number}-real" for number in local_architectures()) or "90"
    return {
        "wanted": is_wanted(),
        "nvcc": nvcc or "",
        "libraries": libraries,
        "architectures": architectures,
    }


if __name__ == "__main__":
    print(_jax_requirement() if sys.argv[1:] == ["--jax"] else json.dumps(_describe()))
