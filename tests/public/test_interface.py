"""What the user docs show, reached as a user reaches it. Anything may be added; nothing here may go."""

import json
import re
from importlib import metadata
from pathlib import Path

import pytest

FLAGS = {
    "run": "--vendor --simulate --chip --cann",
    "install": "--vendor --torch --dry-run",
    "status": "--vendor --json",
    "matrix": "--json",
    "lock": "--pack --supported",
    "check": "--pack --supported --json --github",
    "verify": "--vendor --simulate --chip --cann --op --replay --json --engine --model --layers",
}
VARIABLES = """
    DLPATCH_VENDOR DLPATCH_PACKS DLPATCH_ENABLE DLPATCH_DISABLE DLPATCH_VERSIONS DLPATCH_FORCE DLPATCH_LOG
    DLPATCH_REFERENCE DLPATCH_COMPARE DLPATCH_CPU_ISA DLPATCH_TRANSPORT_ADDRESS DLPATCH_SIMULATOR_OPTIONS
"""
MODEL_RECORD = """
    engine engine_options model layers model_layers dtype quantisation vendor device facts caveats versions
    machine packs situations attention_scale fallbacks notes first_difference logs passed
"""
REPORT = "patches vendor vendor_detail engines versions fallbacks warnings errors"
LIMITS = """
    dtypes block_sizes cache_layout cached_prefill_runs_alone captures_graphs max_graph_batch
    equal_tokens_across_ranks max_graph_context
"""
# By op: its class, and the parameters of a call.
OPS = {
    "linear": ("Linear", "x weight bias"),
    "rms_norm": ("RmsNorm", "x weight"),
    "add_rms_norm": ("AddRmsNorm", "x residual weight"),
    "rotary": ("Rotary", "query key cos sin"),
    "multimodal_rotary": ("MultimodalRotary", "query key cos sin"),
    "gated_activation": ("GatedActivation", "x"),
    "cache_write": ("CacheWrite", "key value key_cache value_cache batch"),
    "paged_attention": ("PagedAttention", "query key value key_cache value_cache batch"),
    "latent_cache_write": ("LatentCacheWrite", "latent rope latent_cache rope_cache batch"),
    "latent_attention": ("LatentAttention", "query_latent query_rope latent_cache rope_cache batch"),
    "vision_attention": ("VisionAttention", "query key value lengths"),
    "moe_routing": ("MoeRouting", "logits bias"),
    "experts": ("Experts", "x weights ids gate_up down"),
    "lora": ("Lora", "x down up adapters"),
    "w8a8_linear": ("W8A8Linear", "x packed bias"),
    "w4a16_linear": ("W4A16Linear", "x packed bias"),
}
MEMBERS = {
    "dlpatch.vendors.interface:Vendor": """
        detect device kernels limits check libraries facts caveats collective_backend ray_resource
        visible_devices_variable rivals workarounds
    """,
    "dlpatch.vendors.device:Device": "new_graph",
    "dlpatch.kernels.contracts:": """
        ActivationSpec AttentionSpec Batch CacheSpec ExpertsSpec LatentAttentionSpec LatentCacheSpec
        LinearSpec MultimodalRotarySpec NormSpec Op Packed RotarySpec RoutingSpec VisionAttentionSpec
        W4A16Spec CONTRACTS
    """,
    "dlpatch.kernels.contracts:W8A8Linear": "prepare",
    "dlpatch.kernels.contracts:W4A16Linear": "prepare",
    "dlpatch.kernels.limits:Limits": LIMITS,
    "dlpatch.kernels.op:Op": "unsupported fall_back",
    "dlpatch.kernels.graph:": "refuse_capture",
    "dlpatch.kernels.graph:Graph": "capture replay",
    "dlpatch.vendors.ascend.simulator.counts:": "read_counts",
}

PACKS = """
import dlpatch

assert set(dlpatch.__all__) >= {"DlpatchError", "Pack", "Report", "apply", "revert", "status"}
pack = dlpatch.Pack("acme", engine="toy")
options = dict(
    reason="Why.", remove_when="When.", versions=">=1,<2", vendors=["cpu"], requires={"packaging": ">=1"},
    order=1, enabled=True,
)
pack.wrap("toy:one", name="wrapped", **options)(lambda original: original() + 10)
pack.replace("toy:two", name="replaced", **options)(lambda: 20)
pack.build("toy:THREE", name="built", **options)(lambda original: original * 10)
pack.add("toy:four", name="added", **options)(lambda: 40)
pack.setup("subject", name="prepared", **options)(lambda: None)
pack.model("Net", "nets:Net", **options)
pack.watch("toy:one", versions=">=1", reason="Why.")

@pack.model_registry("toy:MODELS")
def register(registry, architecture, implementation):
    registry[architecture] = implementation
    return lambda: registry.pop(architecture)

@pack.wrap("toy:one", reason="Why.", enabled=False)
def off(original):
    return 0

def states(report):
    assert isinstance(report, dlpatch.Report) and "acme.wrapped" in str(report)
    assert all(hasattr(report, name) and name in report.to_dict() for name in REPORT.split())
    return {p.id: (p.target, p.state) for p in report.patches if isinstance(p.detail, str)}

assert states(dlpatch.apply(engine="toy", vendor=None))["acme.wrapped"] == ("toy:one", "pending")
import toy
assert (toy.one(), toy.two(), toy.THREE, toy.four(), toy.MODELS) == (11, 20, 30, 40, {"Net": "nets:Net"})
now = states(dlpatch.status())
assert (now["acme.wrapped"][1], now["acme.Net"][1], now["acme.off"][1]) == ("applied", "applied", "skipped")
dlpatch.revert(engine="toy")
assert toy.one() == 1
dlpatch.revert()
dlpatch.apply()
try:
    pack.wrap("not a target", reason="Why.")
except dlpatch.DlpatchError:
    pass
else:
    raise AssertionError("nothing was raised")
"""

MODULES = """
import importlib, inspect

for path, names in MEMBERS.items():
    module, _, name = path.partition(":")
    owner = importlib.import_module(module)
    owner = getattr(owner, name) if name else owner
    assert not [name for name in names.split() if not hasattr(owner, name)], path

from dlpatch.kernels import contracts, graph
from dlpatch.kernels.limits import Limits
from dlpatch.kernels.op import Op
from dlpatch.vendors.ascend.simulator.counts import read_counts
from dlpatch.vendors.device import Device
from dlpatch.vendors.interface import Vendor

for op, (name, parameters) in OPS.items():
    contract, parameters = getattr(contracts, name), ["self", *parameters.split()]
    assert issubclass(contract, Op) and contract.name == op, op
    bound = inspect.signature(contract.__call__).bind(*parameters).arguments
    assert list(bound) == parameters, op

class Acme(Vendor):
    name, device_type = "acme", "cpu"
    def detect(self): return False
    def device(self): return Device(self.device_type)

Acme().device()
Limits(**{name: getattr(Acme().limits(), name) for name in LIMITS.split()})
graph.refuse_capture("Why.")
assert not read_counts(".")
"""


def missing(names, found):
    return set(names.split()) - set(found)


def test_packs_and_reports(python, tmp_path):
    (tmp_path / "toy.py").write_text("def one(): return 1\ndef two(): return 2\nTHREE = 3\nMODELS = {}\n")
    (tmp_path / "nets.py").write_text("class Net: ...\n")
    python("-c", f"REPORT = {REPORT!r}\n{PACKS}", DLPATCH_VERSIONS="toy=1.0")


@pytest.mark.torch
@pytest.mark.slow
def test_module_paths_and_ops(python):
    python("-c", f"MEMBERS, OPS, LIMITS = {(MEMBERS, OPS, LIMITS)!r}\n{MODULES}")


@pytest.mark.parametrize("command", FLAGS)
def test_flags(dlpatch, command):
    usage = dlpatch(command, "--help").stdout.split("\n\n")[0]
    assert not missing(FLAGS[command], re.findall(r"--[a-z-]+", usage))


def test_version(dlpatch):
    assert dlpatch("--version").stdout.split() == ["dlpatch", metadata.version("dlpatch")]


def test_variables(dlpatch):
    assert not missing(VARIABLES, re.findall(r"^  (DLPATCH_[A-Z_]+)  +\S", dlpatch("--help").stdout, re.M))


def test_error_classes(python):
    names = """
        ConfigurationError ConflictError DeclarationError DriftError InstallError LockError NetworkError
        PatchError SourceError UnsupportedError VendorError VersionError
    """
    script = """
import dlpatch
for name in dlpatch.errors.__all__:
    assert issubclass(getattr(dlpatch.errors, name), dlpatch.DlpatchError), name
    print(name)
"""
    assert not missing(names, python("-c", script).stdout.split())


def test_exit_codes(dlpatch, tmp_path):
    (tmp_path / "plain").write_text("Not executable.")
    dlpatch("run", "--vendor", "none", "--", "sh", "-c", "exit 7", code=7)
    dlpatch("run", "--", "./plain", code=126)
    dlpatch("run", "--", "no-such-command", code=127)
    dlpatch("status", code=1, DLPATCH_PACKS="no_such_pack")
    dlpatch("no-such-command", code=2)


def test_vendor_names(dlpatch):
    message = dlpatch("status", "--vendor", "unheard", code=2).stderr
    assert not missing("cpu ascend maca camb none", re.findall(r"\w+", message))


def test_chips(dlpatch):
    message = dlpatch("run", "--vendor", "ascend", "--simulate", "--chip", "Z", "--", "true", code=2).stderr
    assert not missing("A2 A3 310P", re.findall(r"\w+", message))


@pytest.mark.parametrize(
    ("vendor", "packs"),
    [
        ("cpu", "lmdeploy vllm sglang"),
        ("ascend", "ascend_lmdeploy ascend_vllm ascend_sglang"),
        ("camb", "camb_sglang"),
    ],
)
def test_pack_names_and_patch_ids(python, tmp_path, vendor, packs):
    for engine in ("lmdeploy", "vllm", "sglang"):
        (tmp_path / engine).mkdir()
        (tmp_path / engine / "__init__.py").touch()
    script = "import dlpatch; print(*(patch.id for patch in dlpatch.status().patches))"
    ids = python("-c", script, DLPATCH_VENDOR=vendor).stdout.split()
    assert not missing(packs, (name.partition(".")[0] for name in ids))
    documented = """
        lmdeploy.isolate_cached_prefill vllm.isolate_cached_prefill sglang.isolate_cached_prefill
    """
    assert not missing(documented + "camb_sglang.no_mlu_backend" * (vendor == "camb"), ids)


def test_status_json(dlpatch, tmp_path):
    (tmp_path / "toy.py").write_text("def one(): return 1\n")
    (tmp_path / "acme.py").write_text(
        "import dlpatch\ndlpatch.Pack('acme', 'toy').replace('toy:one', reason='Why.', name='two')(lambda: 2)"
    )
    report = json.loads(dlpatch("status", "--json", DLPATCH_PACKS="acme").stdout)
    assert not missing(REPORT, report)
    assert not missing("id target state detail remove_when", report["patches"][0])
    assert not missing("name version driver", report["engines"][0])


def test_matrix_json(dlpatch):
    assert not missing("vendors evidence cells kept_out", json.loads(dlpatch("matrix", "--json").stdout))


@pytest.mark.torch
@pytest.mark.slow
def test_verify_json(dlpatch):
    call = Path(__file__).parent / "fixtures" / "calls" / "rms_norm.safetensors"
    record = json.loads(dlpatch("verify", "--vendor", "cpu", "--replay", call, "--json").stdout)
    assert not missing("vendor device facts caveats versions machine limits results passed", record)
    assert not missing(LIMITS, record["limits"])
    assert not missing("isa", record["facts"])
    keys = "op dtype tolerance worst_error cases kernel_cases fallbacks failures"
    assert not missing(f"{keys} kernel_seconds reference_seconds", record["results"][0])


def test_verify_model_json():
    """The keys of the parts. The engine suite checks those of the whole record, which needs an engine."""
    from dlpatch.verify.judge import ScaleResult, SituationResult
    from dlpatch.verify.tolerance import Tolerance
    from dlpatch.verify.verification import Difference

    keys = {
        SituationResult: "name happened detail tokens other_choices median_error worst_error tolerance "
        "problems",
        Tolerance: "margin median worst outliers",
        ScaleResult: "error limit phase",
        Difference: "detail layer layer_name op op_module saved_call",
    }
    assert not any(missing(names, part.__dataclass_fields__) for part, names in keys.items())


def test_entry_points(python):
    ours = {(point.group, point.name, point.value) for point in metadata.distribution("dlpatch").entry_points}
    assert ours >= {
        ("console_scripts", "dlpatch", "dlpatch.cli.main:main"),
        ("pytest11", "dlpatch", "_dlpatch_entry.pytest_plugin"),
        ("sglang.srt.platforms", "dlpatch", "_dlpatch_entry.sglang:platform"),
    }
    python("-c", "from dlpatch.cli.main import main; from _dlpatch_entry.sglang import platform")


def test_entry_point_groups(dlpatch, tmp_path):
    info = tmp_path / "acme-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: acme\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[dlpatch.packs]\nacme = acme\n[dlpatch.vendors]\nacme = acme_device:vendor\n"
    )
    (tmp_path / "toy.py").touch()
    (tmp_path / "acme.py").write_text(
        "import dlpatch\ndlpatch.Pack('acme', 'toy').add('toy:one', reason='Why.', name='one')(lambda: 1)"
    )
    (tmp_path / "acme_device.py").write_text(
        "from dlpatch.vendors.interface import Vendor\n"
        "class Acme(Vendor):\n"
        "    name, device_type, detect, device = 'acme', 'cpu', lambda self: False, None\n"
        "vendor = Acme()\n"
    )
    report = json.loads(dlpatch("status", "--json", DLPATCH_VENDOR="acme", PYTHONPATH=str(tmp_path)).stdout)
    assert report["vendor"] == "acme"
    assert "acme.one" in {patch["id"] for patch in report["patches"]}


def test_pytest_plugin(python, tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import pytest\n"
        "@pytest.mark.skip\n@pytest.mark.dlpatch('acme', vendor='none')\ndef test_marker(): ...\n"
        "def test_fixture(apply_pack): assert callable(apply_pack)\n"
    )
    python("-m", "pytest", "--strict-markers", "--dlpatch-require-calls", "test_it.py")
