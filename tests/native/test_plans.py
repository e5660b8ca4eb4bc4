"""Launch plans for other cards, and the workspace that plans must fit. Neither needs a GPU."""

import os
import shutil
import subprocess

import jax
import jax.numpy as jnp
import pytest
from harness import ROOT, each
from raw_calls import record_calls

from benchmarks import inputs
from benchmarks.workloads import SUITES

# Architecture, lanes in a warp, multiprocessors, a block's shared memory, L2, blocks in a cluster.
CARDS = {
    "T4": (75, 32, 40, 64 << 10, 4 << 20, 1),
    "A100": (80, 32, 108, 163 << 10, 40 << 20, 1),
    "L4": (89, 32, 58, 99 << 10, 48 << 20, 1),
    "H200": (90, 32, 132, 227 << 10, 60 << 20, 16),
    "RTX5090": (120, 32, 170, 99 << 10, 96 << 20, 8),
    "MI250": (0, 64, 104, 64 << 10, 8 << 20, 1),
    "MI300": (0, 64, 304, 64 << 10, 4 << 20, 1),
}


@pytest.fixture(scope="module")
def check_plans(tmp_path_factory):
    if not (compiler := shutil.which(os.environ.get("CXX", "c++"))):
        pytest.skip("needs a C++ compiler")
    program = tmp_path_factory.mktemp("plans") / "check_plans"
    sources = [ROOT / "tests/native/check_plans.cc", *ROOT.glob("cuda/tuning/*.cc")]
    options = ["-std=c++20", "-O1", f"-I{ROOT}"]
    subprocess.run([compiler, *options, *sources, "-o", program], check=True)
    return program


@each("card", CARDS)
def test_every_plan_fits_the_card(check_plans, card):
    done = subprocess.run([check_plans, *map(str, CARDS[card])], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert int(done.stdout) > 1_000_000


def test_a_card_without_room_is_noticed(check_plans):
    done = subprocess.run([check_plans, "75", "32", "40", "8192", "1", "1"], capture_output=True)
    assert done.returncode == 1


@each("suite", ["main", "between", "neighbors", "widths"])
@pytest.mark.usefixtures("cpu")
@jax.numpy_dtype_promotion("standard")  # The sandwich is a plain formula under `fuse`.
@jax.numpy_rank_promotion("allow")
def test_the_workspace_is_under_a_tenth_of_x(suite):
    for workload in SUITES[suite]:
        operation, shape = workload.operation, workload.full_shape(2**27)
        args = jax.eval_shape(
            lambda o=operation, s=shape: inputs.draw(o.arguments, s, jnp.bfloat16)
        )

        def step(*args, operation=operation):
            if len(operation.passes) == 1:
                return operation.ours(*args)
            results, pull_back = jax.vjp(operation.ours, *args)
            return results, [pull_back(results)[i] for i in operation.varying]

        largest = max(call.results[-1].size for call in record_calls(step, *args))
        assert 4 * largest < 0.1 * 2 * args[0].size, workload.label
