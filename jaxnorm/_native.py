"""Loads the kernel libraries and registers their targets with XLA."""

import dataclasses
import functools
import importlib
import os
import re
import warnings
from pathlib import Path
from types import ModuleType

import jax

GPU_PLATFORMS = ("cuda", "rocm")
_XLA_PLATFORMS = {"cpu": "cpu", "cuda": "CUDA", "rocm": "ROCM"}


@dataclasses.dataclass(frozen=True)
class Library:
    """One back end's compiled module, or why there is none."""

    module: ModuleType | None
    problem: str = ""


def _jaxlib_ffi_version() -> tuple[int, ...] | None:
    try:
        header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()
    except OSError:
        return None
    return tuple(map(int, re.findall(r"#define XLA_FFI_API_M..OR (\d+)", header))) or None


def _load(platform: str) -> Library:
    try:
        module = importlib.import_module(f"jaxnorm._{platform}")
    except ModuleNotFoundError:
        return Library(None, f"jaxnorm was built without its {platform} kernels")
    except ImportError as error:
        return Library(None, f"jaxnorm's {platform} kernels did not load ({error})")
    # Registering a library that is too new would stop JAX's whole back end from starting.
    if module.ffi_version > (_jaxlib_ffi_version() or module.ffi_version):
        problem = f"jaxnorm's {platform} kernels were built for a newer jaxlib than this one"
        warnings.warn(f"{problem}, and are not used: upgrade jaxlib.", stacklevel=2)
        return Library(None, problem)
    for target, handler in module.handlers.items():
        jax.ffi.register_ffi_target(target, handler, platform=_XLA_PLATFORMS[platform])
    return Library(module)


def _lower_cpu_isa(module: ModuleType) -> None:
    known = ("baseline", "avx2", "avx512")
    limit = os.environ.get("JAXNORM_CPU_ISA", "").lower()
    if limit in module.supported_isas:
        module.choose_isa(limit)
    elif limit and limit not in known:
        warnings.warn(f"JAXNORM_CPU_ISA={limit} is ignored: it takes one of {known}.", stacklevel=2)


LIBRARIES = {platform: _load(platform) for platform in _XLA_PLATFORMS}
if _cpu := LIBRARIES["cpu"].module:
    _lower_cpu_isa(_cpu)


@functools.cache
def why_no_kernels(platform: str) -> str:
    """Why programs for a platform cannot use kernels; empty if they can."""
    if platform not in LIBRARIES:
        return f"jaxnorm has no kernels for {platform}"
    library = LIBRARIES[platform]
    if platform not in GPU_PLATFORMS:
        return library.problem
    command = f"JAXNORM_{platform.upper()}=ON pip install --no-cache-dir ."
    rebuild = f"reinstall jaxnorm on this machine with `{command}`"
    if library.module is None:
        return f"{library.problem}: {rebuild}"
    try:
        devices = jax.local_devices(backend=platform)
    except RuntimeError:  # The program is being exported for another machine.
        return ""
    # One card of each kind: a look at a card opens it.
    for device in {device.device_kind: device for device in reversed(devices)}.values():
        if error := library.module.why_unusable(device.local_hardware_id):
            built = f"kernels for architectures {library.module.architectures}"
            return f"jaxnorm's {built} cannot run on {device.device_kind} ({error}): {rebuild}"
    return ""


def export_checks() -> tuple[jax.export.DisabledSafetyCheck, ...]:
    """What `jax.export.export(..., disabled_checks=)` needs to accept jaxnorm's kernels.

    The process that loads the result must import jaxnorm before it calls it.

    Examples:
        >>> x = jnp.ones((2, 8))
        >>> checks = jaxnorm.export_checks()
        >>> export = jax.export.export(jax.jit(jaxnorm.rms_norm), disabled_checks=checks)
        >>> export(x).call(x).shape
        (2, 8)
    """
    modules = (library.module for library in LIBRARIES.values() if library.module)
    targets = sorted({target for module in modules for target in module.handlers})
    return tuple(map(jax.export.DisabledSafetyCheck.custom_call, targets))
