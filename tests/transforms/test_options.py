"""JAX's options around a call: checkpoint policies, donation and the search for NaNs."""

import contextlib
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from calls import DELICATE, DELICATE_X
from cases import FAMILIES, gradients, with_pullback
from harness import F32, assert_same_bits, assert_trees_close, each, kernel_calls, normal, residuals
from jax.ad_checkpoint import checkpoint_name
from meshes import Program, both_kinds, make_mesh, put

import jaxnorm

policies = jax.checkpoint_policies
POLICIES = {
    "nothing": policies.nothing_saveable,
    "everything": policies.everything_saveable,
    "dots": policies.dots_saveable,
    "named": policies.save_only_these_names("result"),
    "all_but_named": policies.save_anything_except_these_names("result"),
}


@each("case", FAMILIES)
def test_checkpoint_policies_change_no_gradient(kernels, x64, case):
    def block(function):
        def run(x, *rest):
            results = function(x @ normal((10, 10), x.dtype)[None] / 3, *rest)
            return [jnp.cos(checkpoint_name(result, "result")) for result in results]

        return run

    def under_each(*args):
        ours = block(kernels.bind(case.ours))
        return [gradients(jax.checkpoint(ours, policy=p))(*args) for p in POLICIES.values()]

    args = case.arguments()
    want = Program(gradients(block(case.textbook)), *args).run()
    assert_trees_close(kernels.run(under_each, *args), [want] * len(POLICIES))


@each(
    "policy, kept, recomputed",
    [("nothing", 1, [{"y"}]), ("named", 2, [set()]), ("everything", 2, [])],
)
def test_a_policy_decides_what_is_kept_and_what_runs_again(kernels, policy, kept, recomputed):
    @partial(jax.checkpoint, policy=POLICIES[policy])
    def block(x):
        return jnp.sin(checkpoint_name(kernels.bind(jaxnorm.rms_norm)(x), "result")).sum()

    x = normal((4, 8))
    assert residuals(block, x).count((x.shape, "float32")) == kept
    calls = kernel_calls(jax.value_and_grad(block), x)
    forward = [results - {"rstd"} for target, _, results in calls if "forward" in target]
    assert forward == [{"y"}, *recomputed]


@each("case", FAMILIES)
def test_donated_arguments_are_reused_and_others_survive(kernels, case):
    arrays, step = case.arguments(dtype=F32), with_pullback(kernels.bind(case.ours))
    args = jax.block_until_ready([jnp.array(array) for array in arrays])
    want = kernels.watch(lambda: jax.jit(step)(*args))
    assert_same_bits([jnp.copy(array) for array in args], arrays)
    donating = jax.jit(step, donate_argnums=range(len(args)))
    assert_trees_close(kernels.watch(lambda: donating(*args)), want, 1e-5)
    assert all(array.is_deleted() for array in args)


@both_kinds
def test_donated_logits_become_their_gradient_on_a_mesh(cpu, kind):
    def gradient(logits, labels):
        return jax.grad(lambda z: cpu.bind(jaxnorm.cross_entropy)(z, labels).sum())(logits)

    mesh, logits, labels = make_mesh(kind, shape=(8,)), normal((16, 1000)), np.arange(16)
    args = jnp.copy(put(logits, mesh, "a")), put(labels, mesh, "a")
    compiled = jax.jit(gradient, donate_argnums=0).lower(*args).compile()
    memory = compiled.memory_analysis()
    assert memory.alias_size_in_bytes == logits.nbytes / 8 > 4 * memory.temp_size_in_bytes
    want = jax.nn.softmax(logits) - jax.nn.one_hot(labels, 1000)
    assert_trees_close(cpu.watch(lambda: compiled(*args)), want, 1e-6)


@each("name", DELICATE)
def test_debug_nans_raises_no_false_alarm(backend, name):
    step = with_pullback(lambda x: (backend.bind(DELICATE[name])(x),))
    want = backend.run(step, DELICATE_X)
    # Without jit, the saved statistics and then every intermediate value are searched too.
    for context in (contextlib.nullcontext, jax.disable_jit):
        with jax.debug_nans(True), context():
            assert_trees_close(backend.watch(lambda: step(jnp.asarray(DELICATE_X))), want, 1e-5)


@each("option, name", [("debug_nans", "softmax"), ("debug_infs", "log_softmax")])
def test_the_search_names_the_call(backend, option, name):
    function = jax.jit(lambda x, kept: backend.bind(getattr(jaxnorm, name))(x, where=kept) * 2)
    x = np.float32([1, 2, np.inf if option == "debug_nans" else 3])
    with getattr(jax, option)(True), pytest.raises(FloatingPointError, match=f"in jaxnorm_{name}"):
        function(x, np.array([False, True, True]))


@each("name", ["group_norm", "instance_norm", "batch_norm"])
@each("channel_axis", [1, -1])
def test_bfloat16_needs_no_more_memory_than_float16(cpu, name, channel_axis):
    options = {"channel_axis": channel_axis} | ({"num_groups": 32} if name == "group_norm" else {})

    def step(x, dy):
        y, pull_back = jax.vjp(partial(cpu.bind(getattr(jaxnorm, name)), **options), x)
        return y, pull_back(dy)

    def temporary_bytes(dtype):
        x = jax.ShapeDtypeStruct((16, 32, 32, 256), dtype)
        return jax.jit(step).lower(x, x).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(jnp.bfloat16) <= temporary_bytes(jnp.float16)
