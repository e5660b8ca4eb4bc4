"""scikit-build-core, plus nvcc from PyPI where the CUDA kernels are wanted and there is none."""

from typing import Any

import cuda_setup
from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403


def _toolkit() -> list[str]:
    missing = cuda_setup.is_wanted() and not cuda_setup.system_nvcc()
    return [cuda_setup.pypi_toolkit()] if missing else []


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:  # type: ignore[no-redef]
    return build.get_requires_for_build_wheel(config_settings) + _toolkit()


def get_requires_for_build_editable(config_settings: Any = None) -> list[str]:  # type: ignore[no-redef]
    return build.get_requires_for_build_editable(config_settings) + _toolkit()
