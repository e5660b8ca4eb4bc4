import contextlib
import gc
import os

# Before JAX starts. Several workers share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.pop("JAXNORM_IMPLEMENTATION", None)

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")
gc.set_threshold(50_000, 20, 100)  # Tracing makes millions of objects, and few of them are cycles.

pytest.register_assert_rewrite(
    "harness",
    "oracle_norm",
    "oracle_dropout",
    "oracle_softmax",
    "oracle_head",
    "oracle_channels",
    "oracle_moments",
    "oracle_neighbors",
    "oracle_quantize",
)

from harness import BACKENDS, KERNEL_BACKENDS  # noqa: E402
from quick_compiler import compiling_quickly  # noqa: E402
from sampling import outside_the_sample  # noqa: E402


def pytest_addoption(parser):
    parser.addoption("--huge", action="store_true", help="also run the tests on over 2**31 values")
    parser.addoption("--driver", action="append", help="runs the kernels: see support/driver.py")


@pytest.hookimpl(tryfirst=True)  # Before -m selects.
def pytest_collection_modifyitems(items):
    for item in outside_the_sample(items):
        item.add_marker("exhaustive")


def pytest_report_header():
    return f"jax {jax.__version__}, back ends: {', '.join(map(str, BACKENDS))}"


@pytest.fixture(params=BACKENDS, ids=str)
def backend(request):
    """Each kernel library that can run here, and the plain definitions."""
    with jax.default_device(request.param.device):
        yield request.param


@pytest.fixture(params=KERNEL_BACKENDS, ids=str)
def kernels(request):
    with jax.default_device(request.param.device):
        yield request.param


@pytest.fixture
def cpu():
    with jax.default_device(KERNEL_BACKENDS[0].device):
        yield KERNEL_BACKENDS[0]


@pytest.fixture
def cuda():
    if len(KERNEL_BACKENDS) < 2:
        pytest.skip("needs a GPU")
    yield KERNEL_BACKENDS[1]
    KERNEL_BACKENDS[1].library.override()


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


def _tests_rounding_of_plain_jax(item):
    """LLVM's optimiser changes that rounding, so these tests compile as a user's programs do."""
    if item.path.stem in ("test_extremes", "test_norm_edges"):
        return True
    if item.path.parent.name != "ops":
        return False
    if "backend" in item.fixturenames:
        return item.callspec.params["backend"].name == "xla"
    return not {"kernels", "cpu"} & set(item.fixturenames)


@pytest.fixture(autouse=True)
def _compiler(request):
    optimizes = _tests_rounding_of_plain_jax(request.node)
    with contextlib.nullcontext() if optimizes else compiling_quickly():
        yield


@pytest.fixture(autouse=True, scope="module")
def _forget_programs():
    yield
    jax.clear_caches()  # Thousands of compiled programs would exhaust the process's mappings.


@pytest.fixture(params=KERNEL_BACKENDS[0].library.supported_isas)
def cpu_build(request, cpu):
    """The CPU's kernels, in each build that this processor can run."""
    usual = cpu.library.isa()
    cpu.library.choose_isa(request.param)
    yield cpu
    cpu.library.choose_isa(usual)
