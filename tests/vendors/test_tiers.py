"""Which vendors use the Triton tier, and what a vendor on it says when its device is not as it thinks."""

import pytest

from dlpatch.errors import DlpatchError
from dlpatch.vendors import registry, tiers
from dlpatch.vendors.portable import TritonVendor


class Acme(TritonVendor):
    name, device_type = "acme", "cpu"


class Careful(Acme):
    triton_on_request = True

    def kernels(self):
        return ()


@pytest.fixture
def described(monkeypatch):
    def describe(vendor, wish="", is_installed=True):
        monkeypatch.setenv("DLPATCH_TRITON", wish)
        monkeypatch.setattr(tiers, "locate", lambda name: object() if is_installed else None)
        return str(tiers.tiers_of(vendor))

    return describe


def test_a_vendor_with_triton_gets_the_tier_unless_it_is_off_or_missing(described):
    assert described(Acme()) == "Triton's, then the reference"
    assert described(Acme(), " OFF") == "the reference (no Triton tier: DLPATCH_TRITON is off)"
    assert described(Acme(), is_installed=False) == "the reference (no Triton tier: Triton is not installed)"


def test_a_careful_vendor_gets_it_only_on_request(described):
    assert described(Careful()).endswith("(no Triton tier: DLPATCH_TRITON=on asks for it)")
    assert described(Careful(), "on") == "the vendor's, then Triton's, then the reference"


def test_of_the_built_in_cards_only_cuda_has_it_unasked(described):
    vendors = {name: registry.load(name) for name in registry.BUILT_IN if name != "cpu"}
    assert [name for name, vendor in vendors.items() if "Triton's" in described(vendor)] == ["cuda"]
    assert all("Triton's" in described(vendor, "1") for vendor in vendors.values())


class WithoutTriton(Acme):
    capabilities = TritonVendor.__base__.capabilities


@pytest.mark.parametrize(
    ("vendor", "wish", "is_installed", "words"),
    [
        (Acme(), "maybe", True, "Set it to on or off"),
        (Careful(), "on", False, "Triton is not installed"),
        (WithoutTriton(), "on", True, "the vendor acme has no Triton"),
    ],
)
def test_a_wish_that_cannot_be_met_is_an_error(described, vendor, wish, is_installed, words):
    with pytest.raises(DlpatchError, match=words):
        described(vendor, wish, is_installed)


@pytest.mark.torch
@pytest.mark.parametrize(
    ("names", "words"),
    [
        ({"torch_module": "torch_acme"}, "cannot import torch_acme"),
        ({"device_type": "acme"}, "There is no torch.acme. Correct `device_type`"),
        ({"graph_class": "AcmeGraph"}, "There is no torch.cpu.AcmeGraph. Correct `graph_class`"),
    ],
)
def test_a_wrong_name_is_named(names, words):
    with pytest.raises(DlpatchError, match=words):
        type("Wrong", (Acme,), names)().device()
