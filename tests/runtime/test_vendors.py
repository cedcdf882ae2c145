"""The vendor is named or detected, and the device is left to an engine that serves it already."""

import pytest

from dlpatch.errors import VendorError
from dlpatch.vendors import foreign

VENDOR = """
    import os
    from dlpatch import DlpatchError
    from dlpatch.vendors.interface import Vendor

    class Card(Vendor):
        name = device_type = "{name}"
        rivals = {{"toy": ("toy_on_card",)}}
        workarounds = {{"toy": "other"}}
        simulated_chips = ("X1", "X2")

        def detect(self):
            print("detecting {name}")
            if os.environ.get("CARDS") == "broken":
                raise DlpatchError("the driver of the card is missing")
            return "{name}" in os.environ.get("CARDS", "")

        def facts(self):
            return {{"chip": os.environ.get("CHIP", "X1"), "runtime": "8.3.RC1"}}

        def simulate(self, chip):
            return {{"CHIP": chip}}

        def device(self):
            raise AssertionError("choosing a vendor must not load its device")

    vendor = Card()
"""
BY_VENDOR = """
for name in ("cpu", "card", None):
    @pack.add(f"toy:on_{name}", reason="r", vendors=name and [name], name=str(name))
    def marker(): ...
"""
# The machine's own accelerators must not count.
DETECT = """
import dlpatch.vendors.foreign, dlpatch.vendors.registry
dlpatch.vendors.foreign.DEVICES = "devices"
dlpatch.vendors.registry.BUILT_IN = ("cpu",)
import acme
def applied():
    import toy
    return {name for name, state in states().items() if state == "applied"}
"""


def install_card(project, name="card"):
    project.write({f"{name}_vendor.py": VENDOR.format(name=name)})
    project.distribution(name, "1", entry_points=f"[dlpatch.vendors]\n{name} = {name}_vendor:vendor\n")
    project.pack('@pack.add("toy:workaround", reason="r")\ndef workaround(): ...', name="other")


@pytest.fixture
def project(project):
    install_card(project)
    project.pack(BY_VENDOR)
    return project


def detect(project, script, **variables):
    return project.python(DETECT + script, **{"DLPATCH_VENDOR": None, **variables})


def test_cpu_is_picked_only_without_an_accelerator(project):
    detect(project, "assert applied() == {'acme.cpu', 'acme.None'}")
    detect(project, "assert applied() == {'acme.card', 'acme.None', 'other.workaround'}", CARDS="card")


def test_a_broken_or_ambiguous_accelerator_is_an_error_unless_a_vendor_is_named(project):
    install_card(project, "board")
    detect(project, "with refused('driver of the card'): applied()", CARDS="broken")
    detect(project, "with refused('board, card', 'DLPATCH_VENDOR'): applied()", CARDS="card board")
    detect(project, "assert applied() == {'acme.None'}", CARDS="broken", DLPATCH_VENDOR=" None ")


def test_a_rival_layer_keeps_the_device_unless_a_vendor_is_named(project):
    project.write({"toy_on_card.py": "1 / 0"})
    result = detect(project, "assert applied() == {'acme.None'}", CARDS="card")
    assert "the device is left to toy: toy_on_card is installed" in result.stderr
    detect(project, "assert 'acme.card' in applied()", CARDS="card", DLPATCH_VENDOR="card")


def test_an_nvidia_gpu_is_left_to_the_engine(project):
    project.write({"devices/nvidia0": ""}, project.root)
    project.write({"torch/__init__.py": "1 / 0", "torch/version.py": "cuda: Optional[str] = '12.8'"})
    result = detect(project, "assert applied() == {'acme.None'}", CUDA_VISIBLE_DEVICES=None)
    assert "NVIDIA GPU, which the engine serves itself" in result.stderr


@pytest.mark.parametrize(
    ("node", "build", "visible", "expected"),
    [
        ("nvidia0", "cuda", "", None),
        ("nvidia0", "cpu", "0", VendorError),
        ("kfd", "hip", "0", "an AMD GPU"),
        ("kfd", "cpu", "0", None),
        ("null", "cuda", "0", None),
    ],
)
def test_accelerators_of_the_engines_own(tmp_path, monkeypatch, node, build, visible, expected):
    (tmp_path / node).touch()
    monkeypatch.setattr(foreign, "DEVICES", str(tmp_path))
    monkeypatch.setattr(foreign, "torch_build", lambda: build)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.delenv("HIP_VISIBLE_DEVICES", raising=False)
    if expected is VendorError:
        with pytest.raises(VendorError, match="DLPATCH_VENDOR=cpu"):
            foreign.native_accelerator()
    else:
        assert foreign.native_accelerator() == expected


def test_children_inherit_the_vendor_and_never_detect(project):
    script = """
import os, subprocess, sys
applied()
del os.environ["CARDS"]
subprocess.run([sys.executable, "-c", "import toy; toy.on_card(); toy.workaround()"], check=True)
"""
    assert detect(project, script, CARDS="card").stdout == "detecting card\n"


def test_apply_names_the_vendor_until_revert(project):
    project.python("""
        import subprocess, sys, acme, dlpatch, toy
        assert dlpatch.apply("toy", vendor=" Card ").vendor == "card"
        assert hasattr(toy, "on_card") and not hasattr(toy, "on_cpu")
        subprocess.run([sys.executable, "-c", "import toy; toy.on_card()"], check=True)
        with refused("patched for card already"):
            dlpatch.apply("toy", vendor="cpu")
        assert dlpatch.apply("toy").vendor == "card"
        dlpatch.revert("toy")
        assert dlpatch.apply("toy").vendor == "cpu" and not hasattr(toy, "workaround")
    """)


def test_requires_reads_the_facts_of_the_vendor(project):
    project.pack("""
        for name, wanted in dict(a="x1", b="X2, X3", c="!=X1", d="X3,X1").items():
            requires = {"chip": wanted, "runtime": ">=8.3"}
            pack.add(f"toy:{name}", reason="r", requires=requires, name=name)(print)
    """)
    detect(project, "assert applied() == {'acme.a', 'acme.d', 'other.workaround'}", CARDS="card")
