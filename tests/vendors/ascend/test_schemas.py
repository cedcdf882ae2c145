"""Checks every call of torch_npu against the oldest and the newest supported wheel, statically."""

import ast
import inspect
import re
import zipfile
from functools import cache
from pathlib import Path

import pytest
from packaging.version import Version

from dlpatch.base.cache_dir import cache_folder
from dlpatch.index.client import Index
from dlpatch.index.download import copy_members
from dlpatch.index.settings import read_settings
from dlpatch.vendors import ascend
from dlpatch.vendors.ascend import chips, installation
from dlpatch.vendors.ascend.attention_limits import attention_limits
from dlpatch.vendors.ascend.op_limits import op_limits

RELEASES = [installation.OLDEST_TORCH_NPU, Version("2.14.0")]
LIBRARY, GRAPHS = "torch_npu/lib/libtorch_npu.so", "torch_npu/npu/graphs.py"
SOURCE = Path(ascend.__file__).parent
GRAPH_SOURCES = SOURCE / "graph.py", SOURCE.parent / "shared/stream_graph.py"
# What `**self._options` stands for.
NPU_GRAPH_OPTION = "auto_dispatch_capture"
Parameter = inspect.Parameter
#: The oldest release lacks these, so the kernels ask the installed one for them.
ADDED_LATER = {
    "npu_chunk_gated_delta_rule",
    "npu_clipped_swiglu",
    "npu_kv_quant_sparse_flash_attention",
    "npu_lightning_indexer",
    "npu_quant_lightning_indexer",
    "npu_recurrent_gated_delta_rule",
    "npu_sparse_flash_attention",
}


def calls_in(path, prefix):
    nodes = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Call)]
    return [node for node in nodes if ast.unparse(node.func).startswith(prefix)]


CALLS = [call for path in sorted(SOURCE.glob("kernels/**/*.py")) for call in calls_in(path, "torch_npu.")]


@cache
def members(release):
    path = cache_folder("tests", f"torch_npu-{release}.zip")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        index = Index(read_settings())
        copy_members(index, index.wheel("torch-npu", release), {LIBRARY, GRAPHS}.__contains__, path)
    with zipfile.ZipFile(path) as archive:
        schemas = re.findall(rb"(?<=\0)(npu_\w+)\(([ -~]+?)\) -> [ -~]+", archive.read(LIBRARY))
        return {name.decode(): arguments.decode() for name, arguments in schemas}, archive.read(GRAPHS)


def signature(release, op):
    parameters, kind = [], Parameter.POSITIONAL_OR_KEYWORD
    for argument in re.split(r", (?![^\[]*\])", members(release)[0][op]):
        declaration, has_default, default = argument.partition("=")
        if argument == "*":
            kind = Parameter.KEYWORD_ONLY
        else:
            default = default.replace('"', "'") if has_default else Parameter.empty
            parameters.append(Parameter(declaration.split()[-1], kind, default=default))
    return inspect.Signature(parameters)


def bound(call, to):
    return to.bind(*call.args, **{keyword.arg: keyword.value for keyword in call.keywords}).arguments


def left_to_changing_defaults(call):
    old, new = (signature(release, call.func.attr) for release in RELEASES)
    omitted = old.parameters.keys() & new.parameters.keys() - bound(call, old).keys()
    return {name for name in omitted if old.parameters[name].default != new.parameters[name].default}


def test_the_calls_are_the_ops_that_the_chips_list():
    cards = [(chip, release) for chip in chips.CHIPS for release in chips.RELEASES]
    listed = {op for card in cards for op in op_limits(*card).ops | attention_limits(*card).ops}
    assert {call.func.attr for call in CALLS} == listed


@pytest.mark.network
@pytest.mark.parametrize("call", CALLS, ids=lambda call: call.func.attr)
def test_a_call_fits_both_releases_and_relies_on_no_default_that_changed(call):
    assert not any(isinstance(argument, ast.Starred) for argument in call.args)
    if call.func.attr in ADDED_LATER:
        assert call.func.attr not in members(RELEASES[0])[0]
        assert bound(call, signature(RELEASES[-1], call.func.attr))
        return
    old, new = (bound(call, signature(release, call.func.attr)) for release in RELEASES)
    assert old == new
    assert not left_to_changing_defaults(call)


@pytest.mark.network
def test_the_check_sees_a_changed_default_and_a_new_keyword():
    def call(text):
        return ast.parse(text).body[0].value

    assert left_to_changing_defaults(call("torch_npu.npu_moe_init_routing_v2(x, ids)")) == {"quant_mode"}
    with pytest.raises(TypeError, match="cache_mode"):
        left_to_changing_defaults(call("torch_npu.npu_scatter_pa_kv_cache(k, v, a, b, s, cache_mode='Norm')"))


@pytest.mark.network
@pytest.mark.parametrize("release", RELEASES, ids=str)
@pytest.mark.parametrize(
    ("caller", "owner", "method"),
    [
        ("api.graph", "graph", "__init__"),
        ("self._graph.update", "NPUGraph", "update"),
        ("self._graph.replay", "NPUGraph", "replay"),
        ("graph.pool", "NPUGraph", "pool"),
        ("graph.reset", "NPUGraph", "reset"),
    ],
)
def test_graph_calls_fit(release, caller, owner, method):
    def named(name, body):
        return next(node for node in body if getattr(node, "name", None) == name)

    definition = named(method, named(owner, ast.parse(members(release)[1]).body).body)
    calls = [call for path in GRAPH_SOURCES for call in calls_in(path, caller)]
    [call] = [call for call in calls if ast.unparse(call.func) == caller]
    given = {keyword.arg or NPU_GRAPH_OPTION for keyword in call.keywords}
    assert given <= {argument.arg for argument in definition.args.args}
