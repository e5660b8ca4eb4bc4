"""Most of the tests' time goes to LLVM, on programs that run once on tiny arrays.

These options halve it. XLA's own passes, which rewrite, fuse and partition a program, still run.
"""

import contextlib
from unittest import mock

import jax
from jax._src import compiler

OPTIONS = {"xla_backend_optimization_level": 0, "xla_cpu_parallel_codegen_split_count": 1}
if jax.__version_info__ < (0, 11):
    OPTIONS["xla_cpu_use_fusion_emitters"] = False


@contextlib.contextmanager
def compiling_quickly():
    """For every program on the CPU, eager calls too. XLA_FLAGS could not be taken back."""
    usual = compiler.get_compile_options

    def quick(*, backend, env_options_overrides, **others):
        options = (OPTIONS if backend.platform == "cpu" else {}) | (env_options_overrides or {})
        return usual(backend=backend, env_options_overrides=options, **others)

    with mock.patch.object(compiler, "get_compile_options", quick):
        yield
