"""The trial of each kernel before a layer gets it."""

from dataclasses import replace

import pytest
import torch
from torch.utils._pytree import tree_leaves

from dlpatch.engines.shared import active
from dlpatch.engines.shared.layers.elementwise import Rotation
from dlpatch.errors import ConfigurationError, VendorError
from dlpatch.kernels import contracts as ops
from dlpatch.kernels import fallbacks
from dlpatch.kernels.conformance.call import cases
from dlpatch.kernels.inputs import Inputs
from dlpatch.kernels.limits import Limits
from dlpatch.vendors import journal, setting
from dlpatch.vendors.device import Device
from dlpatch.vendors.interface import Vendor
from tests.kernels import planted
from tests.kernels.real_specs import real_specs

NORM = ops.NormSpec(dtype=torch.float16, size=64, eps=1e-6)
ROTARY = ops.RotarySpec(dtype=torch.float16, head_dim=64, rotary_dim=64)


class Acme(Vendor):
    name, device_type, libraries = "acme", "cpu", ("acme_ops",)

    def __init__(self, kernel, chip="one"):
        self.kernel, self.chip, self.errors = kernel, chip, []

    def detect(self):
        return False

    def facts(self):
        return {"chip": self.chip}

    def device(self):
        device = Device("cpu")
        device.synchronize = self.synchronize
        return device

    def synchronize(self):
        if self.errors:
            raise self.errors.pop()

    def kernels(self):
        return [self.kernel]


@pytest.fixture(autouse=True)
def new_machine(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(fallbacks, "_recorded", {})
    monkeypatch.setattr(fallbacks, "listeners", [])
    monkeypatch.setattr(journal, "_started", set())


def start(vendor, spec=NORM):
    return type(active._EngineContext(vendor).build(ops.CONTRACTS[vendor.kernel.name], spec))


def norm_that(act):
    class Norm(ops.RmsNorm):
        calls = 0

        def __call__(self, x, weight):
            Norm.calls += 1
            act()
            return super().__call__(x, weight)

    return Norm


def raises(error):
    def act():
        raise error

    return act


def test_a_refused_kernel_falls_back_with_a_warning_and_an_entry_in_status(caplog):
    assert start(Acme(planted.Crashes), ROTARY) is ops.Rotary
    assert [record.levelname for record in caplog.records] == ["WARNING"]
    journal._started.clear()
    assert journal.read("acme") == [("rotary", f"the device refuses its kernel for {ROTARY}: no such op")]


def test_a_refusal_may_come_only_at_the_next_wait():
    vendor = Acme(norm_that(lambda: vendor.errors.append(RuntimeError("error 507015\n  in the tiling"))))
    assert start(vendor) is ops.RmsNorm
    assert fallbacks.recorded()[0].reason.endswith(": error 507015 in the tiling")


def test_an_error_of_earlier_work_is_not_blamed_on_the_kernel():
    vendor = Acme(norm_that(lambda: None))
    vendor.errors.append(RuntimeError("an earlier op"))
    with pytest.raises(RuntimeError, match="an earlier op"):
        start(vendor)
    assert start(vendor) is vendor.kernel


def test_a_lack_of_memory_is_no_verdict(caplog):
    vendor = Acme(norm_that(raises(RuntimeError("Device out of memory. Tried to allocate 2 MiB"))))
    assert [start(vendor), start(vendor)] == [vendor.kernel] * 2
    assert vendor.kernel.calls == 2 and "The rms_norm kernel runs untried" in caplog.text


@pytest.mark.parametrize(
    "kernel",
    [planted.DropsBias, planted.ReturnsFloat32, planted.WritesOneSlotLate, planted.ForgetsZeroPoints],
)
def test_a_wrong_kernel_stops_every_start(kernel):
    spec = next(cases(kernel, torch.bfloat16, Limits())).spec
    for _ in range(2):
        with pytest.raises(VendorError, match=f"The {kernel.name} kernel gives wrong results") as raised:
            start(Acme(kernel), spec)
        assert str(spec) in str(raised.value) and f"DLPATCH_REFERENCE={kernel.name}" in str(raised.value)


@pytest.mark.parametrize(
    ("variable", "value", "chosen", "warns"),
    [
        ("DLPATCH_REFERENCE", "linear", ops.Linear, False),
        ("DLPATCH_TRIAL", " Off", planted.DropsBias, False),
        ("DLPATCH_TRIAL", "warn", planted.DropsBias, True),
    ],
)
def test_the_switches(monkeypatch, caplog, variable, value, chosen, warns):
    monkeypatch.setenv(variable, value)
    spec = ops.LinearSpec(dtype=torch.float32, in_features=8, out_features=8)
    assert start(Acme(planted.DropsBias), spec) is chosen
    assert ("gives wrong results" in caplog.text) == warns


def test_a_misspelt_mode_is_an_error(monkeypatch):
    monkeypatch.setenv("DLPATCH_TRIAL", "no")
    with pytest.raises(ConfigurationError, match="Set it to on, again, warn or off"):
        start(Acme(planted.DropsBias))


@pytest.mark.parametrize("is_refused", [False, True])
def test_a_verdict_holds_for_one_chip_spec_and_set_of_versions(monkeypatch, is_refused):
    kernel = norm_that(raises(RuntimeError("no")) if is_refused else lambda: None)

    def is_tried(chip="one", spec=NORM):
        calls = kernel.calls
        assert start(Acme(kernel, chip), spec) is (ops.RmsNorm if is_refused else kernel)
        return kernel.calls > calls

    assert is_tried() and not is_tried()
    assert is_tried(chip="two") and is_tried(spec=replace(NORM, size=32))
    for upgraded in ("dlpatch", "torch", "acme_ops"):
        monkeypatch.setattr(setting, "installed_version", {upgraded: "99"}.get)
        assert is_tried() and not is_tried()
    monkeypatch.setattr(setting, "stamp", lambda path: path.endswith("ops/norm.py"))
    assert is_tried() and not is_tried()
    monkeypatch.setenv("DLPATCH_TRIAL", "again")
    assert is_tried()


def test_it_neither_follows_nor_disturbs_the_engines_state():
    vendor, random_state = Acme(norm_that(lambda: None)), torch.get_rng_state()
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device("meta"):
            assert start(vendor) is vendor.kernel
        assert torch.get_default_dtype() == torch.bfloat16
    finally:
        torch.set_default_dtype(torch.float32)
    assert vendor.kernel.calls == 1 and torch.equal(torch.get_rng_state(), random_state)


def test_the_rotary_kernel_is_tried_with_the_layers_heads():
    class FewHeads(ops.Rotary):
        def __call__(self, query, key, cos, sin):
            assert query.shape[1] + key.shape[1] <= 76
            return super().__call__(query, key, cos, sin)

    context = active._EngineContext(Acme(FewHeads))
    rotate, angles = Rotation(context, ops.Rotary, ROTARY), torch.zeros(2, 1, 32)
    for heads, expected in ((32, []), (40, ["rotary"])):
        rotate(*torch.zeros(2, 1, heads, 64), *angles)
        assert [op for op, _ in fallbacks.recorded()] == expected


@pytest.mark.slow
def test_every_op_has_a_small_trial_that_keeps_each_size_of_a_real_model():
    covered = set()
    for contract, spec in real_specs(torch.bfloat16):
        kept = set()
        for tried, arguments, label in contract.trial(Inputs(spec.dtype, Limits()), spec):
            tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]
            assert sum(tensor.nbytes for tensor in tensors) < 40 << 20, (spec, label)
            kept |= {name for name, value in vars(tried).items() if value == vars(spec)[name]}
        assert kept == set(vars(spec)), spec
        covered.add(contract.name)
    assert covered == set(ops.CONTRACTS)


class RoutesInTheModelsDtype(ops.MoeRouting):
    """It rounds its bias, and breaks ties the other way."""

    def __call__(self, logits, bias=None):
        weights, ids = super().__call__(logits.flip(-1), bias if bias is None else bias.flip(-1).bfloat16())
        return weights.bfloat16().float(), self.spec.experts - 1 - ids


class ScalesTheQueryFirst(ops.PagedAttention):
    def __call__(self, query, *rest):
        unscaled = ops.PagedAttention(replace(self.spec, scale=0.7), self.limits)
        return unscaled(query * (self.spec.scale / 0.7), *rest)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", [RoutesInTheModelsDtype, ScalesTheQueryFirst])
def test_a_kernel_that_only_rounds_otherwise_raises_no_alarm(kernel):
    specs = [spec for contract, spec in real_specs(torch.bfloat16) if contract.name == kernel.name]
    assert {start(Acme(kernel), spec) for spec in specs} == {kernel}
