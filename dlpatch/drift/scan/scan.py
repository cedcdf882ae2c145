"""Compares what a plugin uses of an engine in two releases. This is the work of `dlpatch scan`."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

from dlpatch.base.signatures import find_rejected_call, receiver_unnamed
from dlpatch.drift.diffs import diff
from dlpatch.drift.findings import REPLACED_CODE, Finding, judge_seam, record_of
from dlpatch.drift.lockfile import Record
from dlpatch.drift.scan.plugin import read_plugin
from dlpatch.drift.seams import ROLES_OF_USAGES, Dependency, Seam
from dlpatch.drift.source import signatures
from dlpatch.drift.source.reader import Reader
from dlpatch.drift.source.reading_cache import cached_reader
from dlpatch.drift.source.sources import Source
from dlpatch.drift.source.syntax import reading_trees
from dlpatch.drift.usage.finder import find_usages
from dlpatch.drift.usage.records import Usage
from dlpatch.drift.usage.resolver import Resolver
from dlpatch.packs.patch import Site

__all__ = ["Breakage", "Scan", "scan"]

_KINDS = {
    "imported": "import",
    "patched": "patch",
    "overridden": "override",
    "subclassed": "abstract",
    "called": "call",
    "member": "member",
}
_GUARDS = {
    "fallback": "the code has a fallback",
    "version": "the code is under a test of a version",
    "types": "only annotations need it",
}


@dataclass
class Breakage:
    """A breakage is what the upgrade changes for one place in the plugin."""

    level: Literal["error", "note"]
    kind: str
    site: Site
    seam: str
    verdict: str
    details: list[str]
    moved_to: str | None = None
    diff: list[str] = field(default_factory=list)


@dataclass
class Scan:
    """A scan is the whole result of one `dlpatch scan`."""

    old: str = ""
    new: str = ""
    files: int = 0
    breakages: list[Breakage] = field(default_factory=list)
    #: What could not be scanned.
    errors: list[str] = field(default_factory=list)

    @property
    def exit_code(self) -> int:
        return 2 if self.errors else int(any(breakage.level == "error" for breakage in self.breakages))


def scan(folder: Path, old: Source, new: Source, *, whole_diffs: bool) -> Scan:
    """Scans a plugin. Raises SourceError if the folder or a release cannot be read."""
    with cached_reader(old) as before, cached_reader(new) as after, reading_trees():
        code, modules = read_plugin(folder, old.engine)
        upgrade = _Upgrade(find_usages(Resolver(code, before), modules), before, after, whole_diffs)
        # An override of one method may be found through several base classes.
        found = {(each.site, each.kind, each.seam.rpartition(".")[2]): each for each in upgrade.breakages()}
        breakages = sorted(found.values(), key=lambda each: (each.level, each.site, each.seam))
    errors = [f"{code.paths[module]} was not scanned: {fault}." for module, fault in code.faults.items()]
    return Scan(old.label, new.label, len(modules), breakages, [*errors, *upgrade.faults])


def _with_guards_of_imports(usages: list[Usage]) -> list[Usage]:
    """Gives a module's usages the guard of a version, if the plugin imports that module only under one."""
    guards = defaultdict(set)
    for usage in (usage for usage in usages if usage.kind == "own import" and usage.guard != "types"):
        guards[usage.seam].add(usage.guard)
    return [
        replace(usage, guard="version") if guards[usage.module] == {"version"} and not usage.guard else usage
        for usage in usages
    ]


class _Upgrade:
    def __init__(self, usages: list[Usage], before: Reader, after: Reader, whole_diffs: bool) -> None:
        self._before, self._after, self._whole_diffs = before, after, whole_diffs
        self.faults: dict[str, None] = {}
        self._usages: dict[str, list[Usage]] = defaultdict(list)
        for usage in _with_guards_of_imports(usages):
            self._usages[usage.seam] += [usage] if usage.kind in _KINDS else []
        self._own_members = {(usage.site, usage.seam) for usage in usages if usage.kind == "own"}
        self._called = {u.seam.rpartition(".")[2] for u in usages if u.kind in ("untyped", "own")}

    def breakages(self) -> Iterator[Breakage]:
        for name, usages in self._usages.items():
            readings = [reader.read(name) for reader in (self._before, self._after)] if usages else []
            self.faults |= {
                f"{name} cannot be checked, because {each.reason}.": None
                for each in readings
                if each.is_fault
            }
            if readings and readings[0].state == "found" and not readings[1].is_fault:
                found = [*self._of_seam(name, usages), *self._new_abstract_methods(name, usages)]
                yield from {
                    each.site: each
                    for each in sorted(found, key=lambda each: each.level, reverse=True)
                    if each.kind != "abstract"
                }.values()
                yield from (each for each in found if each.kind == "abstract")

    def _of_seam(self, name: str, usages: list[Usage]) -> Iterator[Breakage]:
        old, new = self._before.read(name), self._after.read(name)
        dependencies = [
            Dependency(
                ROLES_OF_USAGES.get(u.kind, "imported" if u.kind == "patched" else None),
                u.site,
                usage=u,
                replaces=u.kind == "patched" and not u.calls_original,
            )
            for u in usages
            if u.kind != "subclassed"
        ]
        seam = Seam(name, dependencies)
        is_replaced = any(each.replaces for each in dependencies)
        if not dependencies or (old.signatures == new.signatures and not is_replaced):
            return
        if new.state == "found":
            record = Record("found", old.signatures, self._before.code(name) if is_replaced else "")
        else:
            record = record_of(seam, self._before, with_code=False)
        finding = judge_seam(seam, record, self._after)
        if finding.verdict in ("missing", "moved"):
            yield from self._absences(finding)
        elif finding.verdict != "unresolved":
            yield from self._changes(finding)

    def _absences(self, finding: Finding) -> Iterator[Breakage]:
        name, usages = finding.seam.name, [each.usage for each in finding.seam.dependencies if each.usage]
        details, moved_to = finding.details or ["it is gone"], finding.moved_to
        owner, doubt = name.rpartition(".")[0], None
        if ":" in owner and self._after.read(owner).state == "missing":
            # The import of the class is reported. Its members count only where they are gone from its new
            # place too.
            homes = self._after.modules_defining(owner)
            path = name.partition(":")[2]
            if not homes or any(self._after.read(f"{home}:{path}").state == "found" for home in homes):
                usages = [
                    usage for usage in usages if usage.kind == "patched" and not self._usages.get(owner)
                ]
            else:
                doubt = f"its class is now in {homes[0]}, perhaps as the base of the one that has it"
        elif ":" not in name and (home := self._new_home_of_module(name)):
            details, moved_to = [f"it moved to {home}"], home
        for usage in (usage for usage in usages if usage.kind != "called"):
            harmless = _GUARDS.get(usage.guard) or doubt or self._why_harmless(usage)
            verdict = "moved" if moved_to else "missing"
            yield Breakage(
                "note" if harmless else "error",
                _KINDS[usage.kind],
                usage.site,
                name,
                verdict,
                [*details, *filter(None, [harmless])],
                moved_to,
            )

    def _why_harmless(self, usage: Usage) -> str | None:
        attribute = usage.seam.rpartition(".")[2]
        if (usage.site, attribute) in self._own_members:
            return "the object may be of the plugin's own class, which has it"
        if usage.kind == "patched" and attribute in self._called and not usage.calls_original:
            return "the plugin calls it itself"
        if usage.sets == "own":
            return "the plugin sets it itself"
        if usage.kind == "overridden" and not usage.calls_original:
            if attribute in self._called:
                return "the plugin calls its own method"
            if attribute.encode() in self._attributes_in_release:
                return "the engine still calls a method of that name"
        return None

    def _changes(self, finding: Finding) -> Iterator[Breakage]:
        name = finding.seam.name
        for dependency in finding.seam.dependencies:
            assert dependency.usage
            kind = _KINDS[dependency.usage.kind]
            guard = _GUARDS.get(dependency.usage.guard) or self._own_caller(dependency.usage)
            if (call := dependency.usage.call) and call.is_opaque and not call.forwards:
                guard = guard or "some of its arguments are not in the source"
            reasons = [problem.text for problem in finding.problems if problem.dependency is dependency]
            if reason := next((text for text in reasons if text != REPLACED_CODE), None):
                details = [reason, *finding.details, *filter(None, [guard])]
                yield Breakage(
                    "note" if guard else "error", kind, dependency.site, name, "signature", details
                )
            elif reasons:
                lines = diff(self._before.text(name), self._after.text(name), whole=self._whole_diffs)
                yield Breakage(
                    "note", kind, dependency.site, name, "body", [*reasons, *finding.details], diff=lines
                )

    def _own_caller(self, usage: Usage) -> str | None:
        """Says why an override's callers are probably the plugin's own, and not the engine's."""
        if usage.kind != "overridden" or not usage.signature:
            return None
        if usage.seam.endswith(".__init__") and f"{usage.unit}()" in self._called:
            return "the plugin makes these objects itself"
        own, olds = signatures.read(usage.signature), self._before.read(usage.seam).signatures
        for old in filter(None, map(signatures.read, olds)):
            required = [
                p
                for p in old.parameters.values()
                if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD
            ]
            least = old.replace(parameters=required)
            if own and find_rejected_call(receiver_unnamed(least), receiver_unnamed(own)):
                return "it did not fit the old signature either"
        return None

    def _new_abstract_methods(self, name: str, usages: list[Usage]) -> Iterator[Breakage]:
        for usage in (usage for usage in usages if usage.kind == "subclassed"):
            known = {*usage.defines, *self._before.abstract_methods(name)}
            for method in (method for method in self._after.abstract_methods(name) if method not in known):
                guard = _GUARDS.get(usage.guard)
                details = [
                    "it is a new abstract method, which the subclass does not define",
                    *filter(None, [guard]),
                ]
                yield Breakage(
                    "note" if guard else "error",
                    "abstract",
                    usage.site,
                    f"{name}.{method}",
                    "signature",
                    details,
                )

    def _new_home_of_module(self, name: str) -> str | None:
        last = name.rpartition(".")[2]
        namesakes = [module for module, _ in self._after.sources() if module.rpartition(".")[2] == last]
        new = [module for module in namesakes if self._before.read(module).state == "missing"]
        return new[0] if len(new) == 1 else None

    @cached_property
    def _attributes_in_release(self) -> set[bytes]:
        return {name for _, source in self._after.sources() for name in re.findall(rb"\.(\w+)\(", source)}
