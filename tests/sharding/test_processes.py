"""What takes a second process: `jax.distributed` and the persistent compilation cache."""

import json
import os
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
import training
from harness import ROOT, run_python


def unused_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


@pytest.mark.exhaustive
def test_two_processes_train_to_the_same_loss_as_one(cpu):
    from parallel_models import losses, tiny

    command = [sys.executable, ROOT / "tests/support/process_distributed.py", unused_address()]
    # gRPC would send even loopback traffic to a proxy.
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    options = {"env": environment | {"JAX_PLATFORMS": "cpu"}, "cwd": ROOT, "text": True}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    workers = [subprocess.Popen([*command, index], **options, **pipes) for index in "01"]
    try:
        want = cpu.watch(lambda: training.losses(jax.jit(training.step), *training.initial(), 4))
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            stock = losses(*tiny("qwen3"))
        outputs = [worker.communicate(timeout=600) for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert [worker.returncode for worker in workers] == [0, 0], outputs
    assert want[-1] < want[0]
    assert stock[-1] < stock[0]
    for printed, _ in outputs:
        report = json.loads(printed.splitlines()[-1])
        np.testing.assert_allclose([report["Auto"], report["Explicit"]], [want, want], 1e-5)
        np.testing.assert_allclose(report["fused"], stock, 1e-4)


@pytest.mark.parametrize("flag", ["0", "1"])
def test_the_persistent_cache_serves_a_second_process_and_only_the_same_call(tmp_path, flag):
    settings = {"JAX_PLATFORMS": "cpu", "JAX_REMOVE_CUSTOM_PARTITIONING_PTR_FROM_CACHE_KEY": flag}
    for order, hit in ((1, False), (-1, True)):
        done = run_python("tests/support/process_cache.py", tmp_path, order, **settings)
        report = json.loads(done.stdout)
        assert {"one device", "explicit", "shard_map", "epsilon"} < set(report["calls"])
        for name, call in report["calls"].items():
            assert call["hit"] == hit, name
            assert call["error"] < 1e-4, name
        assert report["reason"] == "the normalised axis is sharded unevenly"
