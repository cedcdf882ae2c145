"""Runs the shared suite, and one engine's own tests, in an environment that has that engine.

python -m pytest tests/engines --engine vllm [--vendor V [--simulate [--chip C] | --stand-ins]] [-m smoke]

The tests in `vendors/V/` run only for that vendor. No other test names one.
"""

import signal
from importlib.metadata import version
from pathlib import Path

import pytest

from _dlpatch_entry import passive_import
from tests.engines.harness import results
from tests.engines.harness.protocol import ENGINES, is_before
from tests.engines.harness.running.processes import STARTS

HERE = Path(__file__).parent
SUITE = HERE / "suite"
SURVEY = HERE / "survey"
VENDORS = HERE / "vendors"
TARGET = pytest.StashKey()
LAST_FILE = pytest.StashKey()
MARKERS = [
    "smoke: one start of a dense model, and the right tokens",
    "smoke_moe: the same for a mixture of experts",
    "needs(feature, scope=''): left out for an engine in which the feature does not work",
    "on_host: only where the device is the host itself; for tests that no other device would change",
    "capability(*names): only for a vendor that has all of these",
    "dtype(name): only for a device that runs this dtype",
    "engine(*names): only for these engines",
    "simulator: only with --simulate",
    "stand_ins: only with --stand-ins",
    "newest: only for the engine's newest supported release",
    "survey: only with --survey, which leaves out all other tests",
    "upstream: only with --upstream, which leaves out all other tests",
    "mooncake: only with --mooncake, which leaves out all other tests",
    "clients: only with --clients, which leaves out all other tests",
]

pytest.register_assert_rewrite(
    "tests.engines.harness.checks.situations",
    "tests.engines.harness.checks.sampling",
    "tests.engines.suite.quantised",
)


def pytest_addoption(parser):
    group = parser.getgroup("engine suite")
    group.addoption("--engine", choices=ENGINES, help="the engine to test; without it, none is")
    group.addoption("--vendor", default="cpu")
    group.addoption("--simulate", action="store_true", help="on the vendor's simulator")
    group.addoption("--chip", help="the chip to simulate")
    group.addoption("--cann", help="the version of CANN to simulate")
    group.addoption("--stand-ins", action="store_true", help="on the stand-ins for the vendor's libraries")
    group.addoption("--survey", action="store_true", help="run every architecture, and nothing else")
    group.addoption("--upstream", action="store_true", help="run the engine's own tests, and nothing else")
    group.addoption("--mooncake", action="store_true", help="run the tests that need Mooncake, and no others")
    group.addoption("--clients", action="store_true", help="run real clients and tools, and no other tests")
    group.addoption("--cold", action="store_true", help="start every engine anew, without the warm parent")
    group.addoption("--max-cold-starts", type=int, metavar="N", help="fail if the run makes more")
    group.addoption("--host-network", action="store_true", help="do not enter a loopback-only namespace")


def _import_plain_torch():
    """Tests edit checkpoints with torch, which would load the vendor's library without its simulator."""
    with pytest.MonkeyPatch.context() as patched:
        patched.setenv("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
        import torch  # noqa: F401


def pytest_configure(config):
    for marker in MARKERS:
        config.addinivalue_line("markers", marker)
    if config.getoption("engine", None):
        from tests.engines.harness.target import Target

        # The engines that the tests start must ask for their patches themselves.
        passive_import()
        if config.getoption("simulate"):
            _import_plain_torch()
        names = ("engine", "vendor", "simulate", "chip", "stand_ins", "cold", "cann")
        config.stash[TARGET] = Target(*map(config.getoption, names))


def pytest_ignore_collect(collection_path, config):
    engine = config.getoption("engine", None)
    if collection_path.parent == VENDORS and collection_path.is_dir():
        return collection_path.name != config.getoption("vendor") or None
    if collection_path.parent != HERE:
        return None
    if not engine or (collection_path.name.endswith("_tests") and collection_path.name != f"{engine}_tests"):
        return True
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    target = config.stash.get(TARGET, None)
    if target:
        config.hook.pytest_deselected(items=[item for item in items if not _applies(item, target)])
        items[:] = _grouped_by_start([item for item in items if _applies(item, target)])


def _parameter(item, name):
    return getattr(item, "callspec", None) and item.callspec.params.get(name)


def _is_shared(item):
    """Says whether the test is written for every engine."""
    return SUITE in item.path.parents or item.path.parents[1] == VENDORS


def _family(item):
    start = _parameter(item, "start")
    return getattr(start, "family", None) or _parameter(item, "family")


def _applies(item, target):
    """Says whether the test applies here. A feature that is refused has a test of the refusal."""
    gap, family, option = target.driver.gap, _family(item), _parameter(item, "option")
    interface = _parameter(item, "interface") or "offline"
    return not (
        any(gap(*need.args) or gap(need.args[0], family or "") for need in item.iter_markers("needs"))
        or (item.get_closest_marker("on_host") and not target.is_host)
        or not all(
            target.capabilities[name] for need in item.iter_markers("capability") for name in need.args
        )
        or any(only.args[0] not in target.dtypes for only in item.iter_markers("dtype"))
        or any(target.engine not in only.args for only in item.iter_markers("engine"))
        or (item.get_closest_marker("simulator") and not target.simulate)
        or (item.get_closest_marker("stand_ins") and not target.stand_ins)
        or (item.get_closest_marker("newest") and not _is_newest(target.engine))
        or any(
            bool(item.get_closest_marker(kind)) != item.config.getoption(kind)
            for kind in ("survey", "upstream", "mooncake", "clients")
        )
        or (_is_shared(item) and family and gap(family))
        or (item.path.parent == SUITE and option and target.driver.is_absent(option, interface))
        or getattr(_parameter(item, "start"), "dtype", None) not in (None, *target.dtypes[1:])
    )


def _is_newest(engine):
    from dlpatch.releases.catalogue import load_matrix

    return not is_before(engine, load_matrix().engines[engine].newest)


def _grouped_by_start(items):
    """Lets tests with the same `start` parameter follow each other, across files, to share an engine."""
    groups = {}
    for item in items:
        start = _parameter(item, "start")
        groups.setdefault(
            (_is_shared(item) or item.path.parent, repr(start)) if start else item.path, []
        ).append(item)
    return [item for group in groups.values() for item in group]


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session):
    config = session.config
    if TARGET not in config.stash or config.getoption("collectonly"):
        return
    from tests.engines.harness.models import checkpoint
    from tests.engines.harness.running.network import enter_loopback_namespace

    # A shell's background job ignores Ctrl-C, and its children would too. Being ended must still clean up.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    own_tests = [item for item in session.items if not _is_shared(item) and item.path.parent != SURVEY]
    if own_tests or any("smollm2" in item.name for item in session.items):
        checkpoint("smollm2")
    if any("whisper" in item.nodeid for item in session.items):
        from tests.engines.vllm_tests.towers.test_whisper import whisper

        whisper()
    if config.getoption("upstream") and config.getoption("engine") == "vllm":
        from tests.engines.upstream.sources import vllm_tests

        vllm_tests()
    if not config.getoption("host_network") and not enter_loopback_namespace():
        print("\nNo network namespace can be made here: engines may listen on every interface.")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item):
    """Stops the shared engine once another file's tests have no use for it. Some engines spin while idle."""
    target = item.config.stash.get(TARGET, None)
    uses = target and target.shared_uses
    result = yield
    if target and target.shared_uses == uses and item.config.stash.get(LAST_FILE, None) != item.path:
        target.release()
    item.config.stash[LAST_FILE] = item.path
    return result


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    target = item.config.stash.get(TARGET, None)
    # An engine may also fail in a fixture, while it starts or stops.
    has_result = report.failed or (call.when == "call" and report.passed)
    if target and has_result and _is_shared(item) and _family(item):
        cell = (target.engine, version(target.engine), target.vendor, target.evidence, _family(item))
        results.note(*cell, f"{item.nodeid} {target.chip or ''}", report.passed, target.card)
    if target and report.failed and call.when != "teardown":
        if "the end of its output" not in str(call.excinfo and call.excinfo.value):
            report.sections.append(("The end of the engine's output", target.shared_output()[-6000:]))
        if call.when == "call" and not call.excinfo.errisinstance((AssertionError, pytest.fail.Exception)):
            target.release()  # it may be broken, which is no fault of the next test
    return report


@pytest.fixture(scope="session")
def target(request):
    """The engine and vendor of this run: a `harness.target.Target`."""
    return request.config.stash[TARGET]


@pytest.fixture
def engine(target, start):
    """The offline engine of the test's `start`, from `harness.starts`."""
    from tests.engines.harness.checks.situations import small_options

    dtype = start.dtype or target.exact_dtype(start.family)
    options = small_options(target, start.family, dtype, eager=start.eager)
    return target.shared(target.offline, options)


def pytest_sessionfinish(session):
    if TARGET in session.config.stash:
        session.config.stash[TARGET].release()
        if _is_over_budget(session.config) and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_terminal_summary(terminalreporter, config):
    if TARGET in config.stash:
        terminalreporter.line(f"Engine starts: {STARTS['cold']} cold, {STARTS['warm']} from the warm parent.")
    if _is_over_budget(config):
        terminalreporter.line(
            f"This run may make only {config.getoption('max_cold_starts')} cold starts. Let the new test "
            "share a start, mark it `long`, or raise `max_cold_starts` in tools/rows.toml.",
            red=True,
        )


def _is_over_budget(config):
    budget = config.getoption("max_cold_starts", None)
    return budget is not None and STARTS["cold"] > budget
