"""Meshes of host devices, and what a compiled program does on them."""

import collections
import math
import re

import jax
from harness import each
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from quick_compiler import OPTIONS

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
both_kinds = each("kind", [AUTO, EXPLICIT])
_COLLECTIVES = "all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter"


def make_mesh(*kinds, shape=(2, 4)):
    """Its axes are called a and b."""
    rank, devices = len(shape), jax.devices("cpu")[: math.prod(shape)]
    return jax.make_mesh(shape, ("a", "b")[:rank], (kinds * 2)[:rank], devices=devices)


def put(array, mesh, *spec):
    return jax.device_put(array, NamedSharding(mesh, P(*spec)))


class Program:
    """`function`, compiled for `args`."""

    def __init__(self, function, *args, **jit_options):
        self._args = args
        self._compiled = jax.jit(function, **jit_options).lower(*args).compile(OPTIONS)
        self.text = text = self._compiled.as_text()
        self.kernels = set(re.findall(r'custom_call_target="jaxnorm_(\w+)_v\d+"', text))
        self.bytes = collections.Counter()  # That a device receives, for each kind of collective.
        for types, kind in re.findall(rf"= (.*?) ({_COLLECTIVES})(?:-start)?\(", text):
            for bits, sizes in re.findall(r"[a-z](\d*)\[([\d,]*)\]", types):
                count = math.prod(map(int, re.findall(r"\d+", sizes)))
                self.bytes[kind] += count * int(bits or 8) // 8

    def run(self):
        return jax.block_until_ready(self._compiled(*self._args))

    def run_on_kernels(self, backend):
        """Proves that kernels served both directions."""
        assert {name.rpartition("_")[2] for name in self.kernels} >= {"forward", "backward"}
        return backend.watch(self.run)
