"""The compiled libraries, and the package around them."""

import doctest
import shutil
import subprocess
import sys
import sysconfig
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np
import pytest
from harness import DTYPES, each, run_python
from jax.extend.core import Primitive
from oracle_norm import Problem, check_norms

import jaxnorm
from jaxnorm.primitives import compat
from jaxnorm.primitives.ffi import library

LOADED = [one.module for one in library.LIBRARIES.values() if one.module]


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("nm"), reason="needs GNU nm")
def test_libraries_export_only_their_entry_points():
    for module in LOADED:
        command = ["nm", "--dynamic", "--defined-only", "--format=just-symbols", module.__file__]
        symbols = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        assert symbols.split() == [f"PyInit_{module.__name__.split('.')[1]}"]


@each("dtype", DTYPES)
def test_every_cpu_build(cpu_build, dtype):
    activations = [None, "relu", "silu", "gelu", "gelu_exact", "sigmoid", "squared_relu"]
    problems = [Problem.draw((9, 133), dtype, activation=name) for name in activations]
    check_norms(cpu_build, "layer_norm", *problems, Problem.draw((1100, 4096), dtype))


@each("dtype", DTYPES[:2])
def test_every_cpu_build_rounds_as_numpy_does(cpu_build, dtype):
    def through_bias(bias, dtype):
        return cpu_build.bind(jaxnorm.rms_norm)(jnp.zeros(bias.shape), None, bias, dtype=dtype)

    every = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(invalid="ignore", over="ignore"):
        exact = every.astype(np.float32)
        normal = ~(np.abs(exact) < np.finfo(np.float32).smallest_normal)
        widened = cpu_build.run(lambda bias: through_bias(bias, np.float32), every)
        np.testing.assert_array_equal(widened[normal], exact[normal])
        ties = (exact[:-1] / 2 + exact[1:] / 2)[normal[:-1]]
        near = np.concatenate(
            [ties, np.nextafter(ties, 0), np.nextafter(ties, 2 * ties), [65520, 1e9]],
            dtype=np.float32,
        )
        rounded = cpu_build.run(lambda bias: through_bias(bias, dtype), near)
        np.testing.assert_array_equal(
            rounded.astype(np.float32), near.astype(dtype).astype(np.float32)
        )


def test_import_loads_no_framework_and_reads_the_isa_setting():
    code = (
        "import sys, jaxnorm._cpu as cpu;"
        "print(cpu.isa(), *{'flax', 'haiku', 'equinox', 'torch'} & set(sys.modules))"
    )
    assert run_python("-c", code, JAXNORM_CPU_ISA="baseline").stdout.split() == ["baseline"]


def test_import_does_not_wait_for_pallas():
    code = (
        "import sys, jax; before = set(sys.modules); import jaxnorm;"
        "print(*(name for name in sys.modules.keys() - before if 'pallas' in name))"
    )
    assert run_python("-c", code).stdout.split() == []
    assert compat.Primitive is Primitive


# Its handlers tell XLA that they were built for the version of the FFI in the first argument.
WITH_ANOTHER_FFI = """
import ctypes, sys, types, warnings
import jax, numpy as np

version = 0, int(sys.argv[1])

@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.POINTER(ctypes.POINTER(ctypes.POINTER(ctypes.c_int))))
def handler(frame):
    metadata = frame[1][3]
    metadata[6], metadata[7] = version

stages = {"execute": jax.ffi.pycapsule(handler)}
for name in ("jaxnorm._cpu", "jaxnorm._cuda"):
    module = sys.modules[name] = types.ModuleType(name)
    module.handlers, module.ffi_version = {"target": stages}, version
warnings.simplefilter("always", UserWarning)
import jaxnorm

x = np.array([3.0, -3.0])
print(jaxnorm.rms_norm(x, epsilon=0), jaxnorm.softmax(x * 0))
"""


@each("minor", [0, 999])
def test_a_jaxlib_without_our_ffi_gives_plain_jax_and_one_warning(minor):
    done = run_python("-c", WITH_ANOTHER_FFI, minor, JAX_PLATFORMS="cpu")
    assert done.stdout == "[ 1. -1.] [0.5 0.5]\n"
    assert done.stderr.count("Warning: ") == 1
    assert f"`JAXNORM_JAXLIB={jaxlib.__version__} pip install" in done.stderr


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="needs free threading")
def test_the_import_leaves_the_gil_off():
    assert run_python("-c", "import sys, jaxnorm; print(sys._is_gil_enabled())").stdout == "False\n"


@each(
    "version, platform",
    [("PJRT C API\ncuda 13000", "cuda"), ("PJRT C API\nrocm 70000", "rocm"), ("oneapi", "gpu")],
)
def test_a_cards_vendor_is_told_apart(version, platform):
    card = SimpleNamespace(platform="gpu", client=SimpleNamespace(platform_version=version))
    assert library.platform_of(card) == platform


def test_the_package_works_without_its_libraries():
    code = (
        "import sys; sys.modules['jaxnorm._cpu'] = None;"
        "import jaxnorm, numpy as np; x = np.array([3., -3.]);"
        "print(jaxnorm.rms_norm(x, epsilon=0), jaxnorm.explain(jaxnorm.rms_norm, x)[0].reason)"
    )
    printed = run_python("-c", code, JAX_PLATFORMS="cpu").stdout
    assert printed == "[ 1. -1.] jaxnorm was built without its cpu kernels\n"


@each("name", [*filter(str.islower, jaxnorm.__all__), "Quantize"])
def test_each_function_has_an_example_that_runs(name):
    names = {"jax": jax, "jnp": jnp, "jaxnorm": jaxnorm}
    examples = doctest.DocTestParser().get_doctest(
        getattr(jaxnorm, name).__doc__, names, name, None, 0
    )
    failed, attempted = doctest.DocTestRunner().run(examples)
    assert attempted
    assert not failed
