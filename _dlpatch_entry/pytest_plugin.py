"""Applies a pack around a test, and can fail a run in which an applied patch was never called.

pytest loads this in every run, so it imports dlpatch only for a test that asks for a pack.
"""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from _dlpatch_entry import CALL_LOG_VARIABLE, passive_import

if TYPE_CHECKING:
    from dlpatch import Pack, Report

_uncalled: dict[pytest.Config, dict[str, str]] = {}


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("dlpatch").addoption(
        "--dlpatch-require-calls",
        action="store_true",
        help="fail the run if a patch was applied and never called, in any process",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "dlpatch(*packs, vendor=None): apply packs, or their modules, for this test only"
    )
    if _checks_calls(config):
        folder, environment = tempfile.TemporaryDirectory(prefix="dlpatch-calls-"), pytest.MonkeyPatch()
        environment.setenv(CALL_LOG_VARIABLE, folder.name)
        config.add_cleanup(folder.cleanup)
        config.add_cleanup(environment.undo)
        if "dlpatch" in sys.modules:
            # A conftest or `dlpatch run` may have applied patches that log no calls.
            from dlpatch.runtime.activation import runtime

            runtime.reapply()


def pytest_collection_finish(session: pytest.Session) -> None:
    # Importing a pack arms its engine, so tests before the first marked one would otherwise run patched.
    markers = [marker for item in session.items for marker in item.iter_markers("dlpatch")]
    for wanted in dict.fromkeys(argument for marker in markers for argument in marker.args):
        try:
            engines = {pack.engine for pack in _packs([wanted])}
        except Exception:
            # The tests that need the pack report this.
            continue
        for engine in engines:
            sys.modules["dlpatch"].revert(engine)


@pytest.fixture
def apply_pack() -> Iterator[Callable[..., Report]]:
    """`apply_pack(*packs, vendor=None)` applies packs, or their modules, until the test ends."""
    with ExitStack() as stack:
        applied: list[Pack] = []

        def apply(*wanted: Pack | str, vendor: str | None = None) -> Report:
            packs = _packs(wanted)
            applied.extend(packs)
            return _apply(stack, packs, applied, vendor)

        yield apply


@pytest.fixture(autouse=True)
def _dlpatch_marker(request: pytest.FixtureRequest) -> None:
    for marker in request.node.iter_markers("dlpatch"):
        request.getfixturevalue("apply_pack")(*marker.args, **marker.kwargs)


def _packs(wanted: Iterable[Pack | str]) -> list[Pack]:
    """Returns the packs that a test names, each as a pack, by its name or by its module."""
    # A plain import would patch the engines of other tests.
    passive_import()
    from dlpatch.base import plugins
    from dlpatch.errors import ConfigurationError
    from dlpatch.packs import registry
    from dlpatch.runtime.activation import runtime

    runtime.load_requested_packs()
    packs = []
    for item in wanted:
        if not isinstance(item, str):
            packs.append(item)
            continue
        if not any(pack.name == item for pack in registry.packs()):
            plugins.load_module(plugins.adapters().get(item, item), "a test")
        found = [pack for pack in registry.packs() if item in (pack.name, pack.module)]
        found = found or [pack for pack in registry.packs() if pack.module.startswith(item + ".")]
        if not found:
            raise ConfigurationError(
                f"The module {item} declares no pack. Name the module that makes the Pack."
            )
        packs += found
    if not packs:
        raise ConfigurationError('Name a pack or its module, as in @pytest.mark.dlpatch("my_patches").')
    return packs


def _apply(stack: ExitStack, packs: list[Pack], allowed: list[Pack], vendor: str | None) -> Report:
    """Applies the packs until the stack closes. The engines' other packs are off, unless `allowed`."""
    import dlpatch
    from dlpatch import env
    from dlpatch.packs import registry

    engines = sorted({pack.engine for pack in packs})
    others = [
        pack.name
        for pack in registry.packs()
        if pack.engine in engines and pack not in allowed and not registry.is_built_in(pack.module)
    ]
    names = {pack.name for pack in allowed}
    disabled = [item for item in env.DISABLE.items() if item not in names]
    stack.enter_context(pytest.MonkeyPatch.context()).setenv(env.DISABLE.name, ",".join(disabled + others))
    if CALL_LOG_VARIABLE in os.environ:
        for pack in packs:
            Path(os.environ[CALL_LOG_VARIABLE], f"{pack.name}.tested").touch()
    for engine in engines:
        stack.callback(dlpatch.revert, engine)
    reports = [dlpatch.apply(engine, vendor) for engine in engines]
    reports[-1].patches = [patch for report in reports for patch in report.patches]
    return reports[-1]


def _checks_calls(config: pytest.Config) -> bool:
    """Tells whether this process checks the call log. Workers of pytest-xdist only write to it."""
    return bool(config.getoption("dlpatch_require_calls")) and not hasattr(config, "workerinput")


def pytest_sessionfinish(session: pytest.Session) -> None:
    if not _checks_calls(session.config):
        return
    folder = Path(os.environ[CALL_LOG_VARIABLE])
    tested = {mark.stem for mark in folder.glob("*.tested")}
    _uncalled[session.config] = uncalled = {
        mark.stem: mark.read_text(encoding="utf-8")
        for mark in sorted(folder.glob("*.applied"))
        if not mark.with_suffix(".called").exists() and (not tested or mark.name.partition(".")[0] in tested)
    }
    if uncalled and session.exitstatus == pytest.ExitCode.OK:
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    uncalled = _uncalled.pop(config, {})
    if uncalled:
        terminalreporter.section("dlpatch: applied and never called", red=True)
        for patch_id, target in uncalled.items():
            terminalreporter.line(
                f"{patch_id} ({target}): no test reaches it, or the engine no longer calls it"
            )
