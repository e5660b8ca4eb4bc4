"""`jax.export`: into a fresh process, for several platforms, and on meshes."""

import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import CASES, FAMILIES, with_pullback
from harness import F32, assert_same_bits, assert_trees_close, each, normal, run_python
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from meshes import AUTO, EXPLICIT, Program, both_kinds, make_mesh, put
from store_exports import any_batch

import jaxnorm
from jaxnorm.primitives.ffi import library

# A build without the GPU's kernels says so when it exports for a GPU.
pytestmark = [pytest.mark.usefixtures("cpu"), pytest.mark.filterwarnings("ignore:This GPU runs")]


def export(function, *args, platforms=("cpu",)):
    checks = jaxnorm.export_checks()
    return jax.export.export(jax.jit(function), platforms=platforms, disabled_checks=checks)(*args)


def reloaded(exported, vjp_order=1):
    return jax.export.deserialize(exported.serialize(vjp_order))


def test_a_fresh_process_runs_any_batch_and_its_gradient(tmp_path):
    inputs = {case: [case.arguments((b, 4, 10), F32) for b in (1, 5)] for case in FAMILIES}
    for case in FAMILIES:
        exported = export(case.ours, *any_batch(case), platforms=("tpu", "cpu", "cuda"))
        (tmp_path / f"{case}.exported").write_bytes(exported.serialize(vjp_order=1))
        (tmp_path / f"{case}.inputs").write_bytes(pickle.dumps(inputs[case]))
    run_python("tests/support/process_export.py", tmp_path, JAX_PLATFORMS="cpu")
    for case in FAMILIES:
        outputs = pickle.loads((tmp_path / f"{case}.outputs").read_bytes())
        for args, (got, on_kernels) in zip(inputs[case], outputs, strict=True):
            assert on_kernels == (True, True), case
            assert_trees_close(got, Program(with_pullback(case.textbook), *args).run(), 1e-4)


def test_each_platform_gets_its_own_choice(backend):
    case, platforms = CASES[0], ("tpu", "cpu", "rocm" if backend.name == "rocm" else "cuda")
    ours = partial(case.ours, implementation="xla" if backend.name == "xla" else None)
    exported = export(ours, *any_batch(case), platforms=platforms)
    libraries = sum(not library.why_no_kernels(platform) for platform in platforms)
    calls = exported.mlir_module().count("@jaxnorm_layer_norm_forward_v1(")
    assert calls == libraries * (backend.name != "xla")
    args = case.arguments(dtype=F32)
    got = backend.run(with_pullback(reloaded(exported).call), *args)
    assert_trees_close(got, Program(with_pullback(case.textbook), *args).run(), 1e-4)


def test_kernels_need_the_checks():
    with pytest.raises(ValueError, match="jaxnorm_rms_norm_forward_v1"):
        jax.export.export(jax.jit(jaxnorm.rms_norm), platforms=["cpu"])(normal((2, 8)))


def test_the_public_containers_are_serialised(cpu):
    def function(x, running, quantize, key):
        x, stats = jaxnorm.batch_norm(jaxnorm.dropout(x, rate=0.5, key=key), return_stats=True)
        y = jaxnorm.rms_norm(x, quantize=quantize, return_stats=True)
        return y, jaxnorm.update_running_stats(running, stats)

    running = jaxnorm.Stats(normal(8), normal(8) ** 2)
    quantize = jaxnorm.Quantize(jnp.int8, np.float32(0.1), "away", (-100, 90))
    args = normal((4, 8)), running, quantize, jax.random.key(0)
    got = cpu.watch(lambda: reloaded(export(function, *args), 0).call(*args))
    want = jax.jit(function)(*args)
    assert jax.tree.structure(got) == jax.tree.structure(want)
    assert_same_bits(got, want)


@each("case", [case for case in FAMILIES if case.name in ("add_layer_norm", "batch_norm")])
@both_kinds
def test_a_step_on_a_mesh(cpu, case, kind):
    """With its gradient inside: JAX gathers the cotangents of any exported call on an auto mesh."""
    mesh, arrays = make_mesh(kind, shape=(4,)), case.arguments((8, 4, 10), F32)
    pairs = zip(arrays, case.layouts, strict=True)
    args = [put(array, mesh, "a" if "b" in layout else None) for array, layout in pairs]
    with jax.set_mesh(mesh):
        program = Program(reloaded(export(with_pullback(case.ours), *args), 0).call, *args)
        got = program.run_on_kernels(cpu) if kind == EXPLICIT else program.run()
    assert_trees_close(got, Program(with_pullback(case.textbook), *arrays).run(), 1e-4)
    assert set(program.bytes) == {"all-reduce"}


@each(
    "kind, batch, reason",
    [(AUTO, "8", "rule cannot be exported"), (EXPLICIT, "4 * b", "with symbolic shapes")],
)
def test_where_an_export_takes_plain_jax(cpu, kind, batch, reason):
    sharding = NamedSharding(make_mesh(kind, shape=(4,)), P("a"))
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"{batch}, 16"), F32, sharding=sharding)
    assert "@jaxnorm_rms_norm_forward" not in export(jaxnorm.rms_norm, x).mlir_module()
    with pytest.raises(ValueError, match=reason):
        export(cpu.bind(jaxnorm.rms_norm), x)


def test_shard_map_keeps_the_kernels_on_an_auto_mesh(cpu):
    x = normal((8, 16))
    with jax.set_mesh(mesh := make_mesh(AUTO, shape=(4,))):
        mapped = jax.shard_map(lambda x: (jaxnorm.softmax(x),), in_specs=P("a"), out_specs=P("a"))
        loaded = reloaded(export(with_pullback(mapped), sharded := put(x, mesh, "a")), 0)
        program = Program(loaded.call, sharded)
        got = program.run_on_kernels(cpu)
    assert_trees_close(got, with_pullback(lambda x: (jax.nn.softmax(x),))(x), 1e-5)
    assert not program.bytes
