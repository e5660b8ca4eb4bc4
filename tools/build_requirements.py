"""The build's requirements that depend on the machine."""

import os
import re
import sys

import machine
import nvcc

# For each Python, the oldest supported jaxlib that has a wheel.
_OLDEST_JAXLIB = {
    **dict.fromkeys([(3, 11), (3, 12), (3, 13), (3, 14)], "0.10.2"),
    (3, 15): "0.11.1",
}


def jaxlib() -> str:
    """Kernels run on the jaxlib that they are built for, and on at least a year of later ones."""
    version = os.environ.get("JAXNORM_JAXLIB") or _OLDEST_JAXLIB.get(sys.version_info[:2])
    if version and not re.match(r"\d+\.\d+", version):
        raise SystemExit(f"JAXNORM_JAXLIB must be a version such as 0.11.2, not {version!r}")
    return f"jaxlib=={version}" if version else "jaxlib"


def for_this_machine() -> list[str]:
    return [jaxlib(), *(nvcc.requirements() if machine.vendor() == "cuda" else [])]
