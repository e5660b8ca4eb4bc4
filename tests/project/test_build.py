"""What the build chooses on machines of every kind, whose programs are scripts here."""

import os
import platform
import sys

import build_requirements
import machine
import nvcc
import pytest
from harness import each

TUNED, NEWEST = "==13.0.*", ">=13.2,<14"
RSQRT = 'mathcalls.h(206): error: exception specification is incompatible with "rsqrt"'


class Machine:
    def __init__(self, folder, monkeypatch):
        self.folder, self.monkeypatch = folder, monkeypatch

    def program(self, path, script):
        file = self.folder / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"#!/bin/sh\n{script}\n")
        file.chmod(0o755)
        return str(file)

    def card(self, capability="9.0", driver="580.65.06", banner=""):
        answers = f"*compute_cap*) echo {capability};; *driver*) echo {driver};; *) echo {banner}"
        self.program("bin/nvidia-smi", f'case "$*" in {answers};; esac')

    def nvcc(self, release, path="bin/nvcc", refuses="nothing", complaint=""):
        answers = (
            f"--version) echo 'release {release}, V{release}.0';;"
            f"*{refuses}*) echo '{complaint}' >&2; exit 1"
        )
        return self.program(path, f'case "$*" in {answers};; esac')

    def glibc(self, version):
        self.monkeypatch.setattr(platform, "libc_ver", lambda: ("glibc", version))

    def set(self, **settings):
        for name, value in settings.items():
            self.monkeypatch.setenv(name, value)


@pytest.fixture
def here(tmp_path, monkeypatch):
    """A machine with no programs."""
    for name in [name for name in os.environ if name.startswith(("CUDA", "JAXNORM"))]:
        monkeypatch.delenv(name)
    (tmp_path / "site/nvidia").mkdir(parents=True)
    (tmp_path / "site/nvidia/__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.delitem(sys.modules, "nvidia", raising=False)
    here = Machine(tmp_path, monkeypatch)
    here.set(PATH=f"{tmp_path}/bin", CUDA_HOME=f"{tmp_path}/cuda", ROCM_PATH=f"{tmp_path}/rocm")
    here.glibc("2.36")
    return here


def fetched():
    return [name.split("]")[1] for name in build_requirements.for_this_machine()[1:]]


def test_no_card_needs_no_toolkit(here):
    assert (machine.vendor(), machine.jax_requirement(), fetched()) == ("none", "jax", [])


@each(
    "release, driver, banner, jax",
    [
        ("12.4", "535.1", "", "jax[cuda12]"),
        ("12.9", "580.1", "", "jax[cuda13]"),
        ("13.2", "580.1", "CUDA Version: 13.0", "jax[cuda13]"),
        ("13.0", "535.1", "CUDA Version: 13.0", "jax[cuda13]"),  # Forward compatibility.
    ],
)
def test_a_suitable_system_compiler_is_taken(here, release, driver, banner, jax):
    here.card(driver=driver, banner=banner)
    path = here.nvcc(release)
    assert (fetched(), machine.jax_requirement()) == ([], jax)
    assert nvcc.choose() == {"nvcc": path, "libraries": "", "architectures": "90-real"}


@each(
    "glibc, gcc, card, release",
    [
        ("2.41", "15", "12.0", TUNED),
        ("2.42", "15", "9.0", NEWEST),
        ("2.39", "16.1.0", "9.0", NEWEST),
        ("2.39", "13", "10.7", NEWEST),
    ],
)
def test_pypis_toolkit_suits_the_machine(here, glibc, gcc, card, release):
    here.card(card)
    here.glibc(glibc)
    here.program("bin/gcc", f"echo {gcc}")
    assert fetched() == [release]


@each(
    "glibc, system, release",
    [
        ("2.36", {"release": "11.8"}, TUNED),
        ("2.36", {"release": "12.4", "refuses": "sm_120"}, TUNED),
        ("2.36", {"release": "14.0"}, TUNED),
        ("2.42", {"release": "13.0", "refuses": "trial.cu"}, NEWEST),
    ],
)
def test_pypis_compiler_replaces_an_unsuitable_one(here, glibc, system, release):
    here.card("12.0")
    here.glibc(glibc)
    here.nvcc(**system)
    assert fetched() == [release]
    path = here.nvcc("13.2", "site/nvidia/cu13/bin/nvcc")
    libraries = path.replace("bin/nvcc", "lib")
    assert nvcc.choose() == {"nvcc": path, "libraries": libraries, "architectures": "120-real"}


def test_a_second_system_compiler_may_suit_the_driver(here):
    here.card(driver="570.1")
    here.nvcc("13.0")
    older = here.nvcc("12.8", "cuda/bin/nvcc")
    assert (fetched(), nvcc.choose()["nvcc"]) == ([], older)


@each(
    "system, cause",
    [
        (None, "none is installed"),
        ({"release": "13.0"}, "too new for the driver"),
        ({"release": "12.8", "refuses": "trial.cu", "complaint": RSQRT}, "rsqrt"),
    ],
)
@each("step", [build_requirements.for_this_machine, nvcc.choose])
def test_an_old_driver_is_told_what_to_install_before_the_build(here, system, cause, step):
    here.card(driver="570.1")
    if system:
        here.nvcc(**system)
    with pytest.raises(SystemExit, match=rf"(?s){cause}.*driver from 580.*CUDA 12 toolkit"):
        step()


def test_a_named_compiler_is_never_replaced(here):
    here.card(driver="570.1")
    here.nvcc("12.8")
    named = here.nvcc("13.0", "other/nvcc")
    here.set(CUDACXX=named)
    with pytest.raises(SystemExit, match="too new for the driver"):
        fetched()
    here.set(CUDAARCHS="80-real;90")  # For another machine, whose driver is unknown.
    assert nvcc.choose() == {"nvcc": named, "libraries": "", "architectures": "80-real;90"}


@each(
    "python, setting, requirement",
    [
        ((3, 11), "", "jaxlib==0.10.2"),
        ((3, 14), "", "jaxlib==0.10.2"),
        ((3, 15), "", "jaxlib==0.11.1"),
        ((3, 16), "", "jaxlib"),
        ((3, 12), "0.14.0", "jaxlib==0.14.0"),
    ],
)
def test_the_jaxlib_to_build_for(here, monkeypatch, python, setting, requirement):
    here.set(JAXNORM_JAXLIB=setting)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "version_info", python)
        chosen = build_requirements.for_this_machine()
    assert chosen == [requirement]


@each(
    "agents, setting, vendor, architectures",
    [
        ("gfx000 gfx950 gfx950", "AUTO", "rocm", ["gfx950"]),
        ("gfx90a", "ON", "rocm", ["gfx90a"]),
        ("gfx942", "", "none", ["gfx942"]),
        ("gfx90c gfx1100", "AUTO", "none", []),
    ],
)
def test_amds_cards_are_found(here, agents, setting, vendor, architectures):
    here.program("rocm/bin/rocm_agent_enumerator", f"printf '%s\\n' {agents}")
    here.set(JAXNORM_ROCM=setting)
    assert (machine.vendor(), machine.amd_architectures()) == (vendor, architectures)
    assert machine.jax_requirement() == ("jax[rocm7-local]" if vendor == "rocm" else "jax")


def test_a_setting_beats_a_card(here):
    here.card()
    here.set(JAXNORM_ROCM="ON")
    assert (machine.vendor(), fetched()) == ("rocm", [])
    here.set(JAXNORM_CUDA="ON")
    with pytest.raises(SystemExit, match="one vendor"):
        fetched()


@each("name", ["JAXNORM_CUDA", "JAXNORM_ROCM", "JAXNORM_JAXLIB"])
def test_an_absurd_setting_is_named(here, name):
    here.set(**{name: "maybe"})
    with pytest.raises(SystemExit, match=f"{name} must be .* 'maybe'"):
        fetched()
