"""This machine's GPUs, and which kernels to build for them.

As a script, it answers one question for CMake or make: `vendor`, `amd_architectures` or `jax`.
"""

import os
import re
import subprocess
import sys

OLDEST_NVIDIA_ARCHITECTURE = 75


def output_of(*command: str) -> str:
    """Empty if the program is missing or fails."""
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return ""


def nvidia_architectures() -> list[int]:
    """Those of the machine's cards that the kernels support, such as 90 for Hopper."""
    listed = output_of("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
    found = {int(major + minor) for major, minor in re.findall(r"(\d+)\.(\d)", listed)}
    return sorted(number for number in found if number >= OLDEST_NVIDIA_ARCHITECTURE)


def driver_cuda() -> int | None:
    """The newest major version of CUDA that the driver runs. It runs all the minor ones."""
    # This counts a forward-compatibility package, which the driver's own number does not.
    if stated := re.search(r"CUDA (?:UMD )?Version *: *(\d+)", output_of("nvidia-smi")):
        return int(stated[1])
    driver = output_of("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
    if number := re.match(r"\d+", driver):
        return 13 if int(number[0]) >= 580 else 12 if int(number[0]) >= 525 else 11
    return None


def amd_architectures() -> list[str]:
    """Those of the machine's Instinct cards. The kernels need their 64-lane warps."""
    rocm = os.environ.get("ROCM_PATH", "/opt/rocm")
    listed = output_of("rocm_agent_enumerator") or output_of(f"{rocm}/bin/rocm_agent_enumerator")
    return sorted(set(re.findall(r"\bgfx9(?:08|0a|[45]\w)\b", listed)))


def _setting(name: str, default: str) -> str:
    value = os.environ.get(name) or default
    if value.upper() not in ("ON", "OFF", "AUTO"):
        raise SystemExit(f"{name} must be ON, OFF or AUTO, not {value!r}")
    return value.upper()


def vendor() -> str:
    """Whose GPU kernels to build: "cuda", "rocm" or "none"."""
    # The AMD kernels have never run, so no program gets them unasked.
    cuda, rocm = _setting("JAXNORM_CUDA", "AUTO"), _setting("JAXNORM_ROCM", "OFF")
    if cuda == rocm == "ON":
        raise SystemExit("One build serves one vendor: set JAXNORM_CUDA=OFF or JAXNORM_ROCM=OFF.")
    if "ON" in (cuda, rocm):
        return "cuda" if cuda == "ON" else "rocm"
    if cuda == "AUTO" and nvidia_architectures():
        return "cuda"
    return "rocm" if rocm == "AUTO" and amd_architectures() else "none"


def jax_requirement() -> str:
    """The JAX that can run the kernels on this machine."""
    if vendor() == "cuda" and nvidia_architectures():
        return "jax[cuda13]" if (driver_cuda() or 13) >= 13 else "jax[cuda12]"
    return "jax[rocm7-local]" if vendor() == "rocm" and amd_architectures() else "jax"


if __name__ == "__main__":
    answers = {
        "vendor": vendor,
        "amd_architectures": lambda: ";".join(amd_architectures() or ["gfx90a", "gfx942"]),
        "jax": jax_requirement,
    }
    print(answers[sys.argv[1]](), end="")
