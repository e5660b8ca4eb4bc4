"""What readers and editors are told about the public functions."""

import inspect
import re
import typing
from pathlib import Path

import pytest
from harness import ROOT, each, run_python

import jaxnorm

PAGE = ROOT / "docs" / "reference.md"
ENTRY = re.compile(r"### \[`(\w+)`\]\((.*?)\)\n\n```py\n(.*?)\n```", re.DOTALL)


def parameters_of(function):
    return inspect.signature(function).parameters


@each("name", jaxnorm.__all__)
def test_the_reference_gives_the_true_signature_and_source(name):
    entries = {own: rest for own, *rest in ENTRY.findall(PAGE.read_text(encoding="utf-8"))}
    (link, shown), public, names = entries[name], getattr(jaxnorm, name), {}
    exec(f"def {shown}: ...", names)
    bare = [p.replace(annotation=p.empty) for p in parameters_of(public).values()]
    assert [*parameters_of(names[name]).values()] == bare
    assert (PAGE.parent / link).resolve().relative_to(ROOT) == Path(
        *public.__module__.split(".")
    ).with_suffix(".py")


def has_several_results(name):
    return callable(public := getattr(jaxnorm, name)) and bool(
        {"return_stats", "return_logsumexp"} & {*parameters_of(public)}
    )


@each("name", [*filter(has_several_results, jaxnorm.__all__)])
def test_every_overload_takes_every_argument(name):
    function = getattr(jaxnorm, name)
    overloads = typing.get_overloads(function)
    assert overloads
    for overload in overloads:
        own = dict(parameters_of(overload))
        (keywords,) = typing.get_args(own.pop("options").annotation)
        assert {*own, *keywords.__annotations__} == {*parameters_of(function)}


RESULTS = {
    "layer_norm(x, x, epsilon=0.1)": "Array",
    "layer_norm(x, return_stats=True)": "tuple[Array, Stats]",
    "rms_norm(x, quantize=int8)": "Quantized",
    "rms_norm(x, quantize=int8, return_stats=True)": "tuple[Quantized, Stats]",
    "rms_norm(x, return_stats=flag)": "Array | Quantized | tuple[Array | Quantized, Stats]",
    "add_layer_norm(x, x, rate=0.1, axis=-1)": "tuple[Array, Array]",
    "add_rms_norm(x, x, quantize=int8, return_stats=True)": "tuple[Quantized, Array, Stats]",
    "group_norm(x, num_groups=2)": "Array",
    "instance_norm(x, return_stats=flag)": "Array | tuple[Array, Stats]",
    "batch_norm(x, axis_name='i', return_stats=True)": "tuple[Array, Stats]",
    "cross_entropy(x, x)": "Array",
    "cross_entropy(x, x, return_logsumexp=True)": "tuple[Array, Array]",
}


def test_mypy_knows_the_results_types(tmp_path):
    pytest.importorskip("mypy")
    lines = [
        "from typing import assert_type",
        "from jax import Array",
        "from jaxnorm import *",
        "def use(x: Array, int8: Quantize, flag: bool) -> None:",
        *(f"    assert_type({call}, {result})" for call, result in RESULTS.items()),
    ]
    (program := tmp_path / "uses.py").write_text("\n".join(lines))
    checked = run_python("-m", "mypy", program, check=False)
    assert checked.returncode == 0, checked.stdout
