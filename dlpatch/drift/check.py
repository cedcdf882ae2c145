"""Compares releases with the locks of packs. This is the work of `dlpatch check`."""

from collections import defaultdict
from dataclasses import dataclass, field

from dlpatch.drift.compare import Comparison, compare
from dlpatch.drift.dependencies import PackDependencies
from dlpatch.drift.diffs import BaselineCode, diff
from dlpatch.drift.findings import Finding
from dlpatch.drift.lockfile import lock_path, read_lock
from dlpatch.drift.seams import Dependency
from dlpatch.drift.source.reader import Reader
from dlpatch.drift.source.reading_cache import cached_reader
from dlpatch.drift.source.sources import Source, open_source
from dlpatch.drift.source.syntax import reading_trees
from dlpatch.errors import DlpatchError
from dlpatch.packs.pack import Pack
from dlpatch.packs.patch import Patch

__all__ = ["Check", "check_releases"]

_UNCHECKED = 2


@dataclass
class Check:
    """A check is the whole result of one `dlpatch check`."""

    comparisons: list[tuple[Source, Comparison]] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    #: The reason for each pack of a checked engine that was not compared.
    left_out: dict[str, str] = field(default_factory=dict)

    @property
    def exit_code(self) -> int:
        return _UNCHECKED if self.errors else max((c.exit_code for _, c in self.comparisons), default=0)


def check_releases(sources: list[str], packs: list[Pack], others: list[Pack], *, whole_diffs: bool) -> Check:
    """Compares each source with each pack of its engine. An error in one does not stop the others.

    `others` are the known packs that are not to be checked.
    """
    result = Check()
    engines = sorted({pack.engine for pack in packs})
    dependencies: dict[Pack, PackDependencies] = {}
    for text in sources:
        try:
            source = open_source(text, engines)
        except (DlpatchError, OSError) as error:
            result.errors.append(str(error))
            continue
        result.left_out |= {
            pack.name: "--pack does not name it" for pack in others if pack.engine == source.engine
        }
        comparisons = []
        with cached_reader(source) as reader:
            for pack in (pack for pack in packs if pack.engine == source.engine):
                try:
                    with reading_trees():
                        if pack not in dependencies:
                            dependencies[pack] = PackDependencies(pack)
                        if (
                            len(packs) == 1
                            or lock_path(pack).exists()
                            or dependencies[pack].seams(source.version, reader).by_name
                        ):
                            comparisons.append(
                                compare(dependencies[pack], read_lock(pack), reader, source.version)
                            )
                            _add_diffs(comparisons[-1], source, reader, whole_diffs)
                        else:
                            result.left_out[pack.name] = f"it has no seam in {pack.engine}"
                except (DlpatchError, OSError) as error:
                    if str(error) not in result.errors:
                        result.errors.append(str(error))
        _add_conflicts(comparisons)
        result.comparisons += [(source, comparison) for comparison in comparisons]
    return result


def _add_diffs(comparison: Comparison, source: Source, reader: Reader, whole: bool) -> None:
    baseline_code = BaselineCode(source, comparison.baseline)
    for finding in comparison.findings:
        is_lost = finding.is_drift and any(
            each.replaces or each.role == "watched" for each in finding.seam.dependencies
        )
        if not finding.old or not finding.has_other_code or not (whole or is_lost):
            continue
        if (before := baseline_code.text(finding.seam.name, finding.old.code)) is None:
            finding.details.append(
                f"no diff: the code of {comparison.baseline} is neither cached nor on the index"
            )
        else:
            finding.diff = diff(before, reader.text(finding.seam.name), whole=whole)


def _add_conflicts(comparisons: list[Comparison]) -> None:
    """Refuses two replacements of one function, under whichever of its names."""
    by_place: dict[str, list[tuple[Comparison, Finding, Dependency, Patch]]] = defaultdict(list)
    for comparison in comparisons:
        for finding in comparison.findings:
            is_definition = (
                any("(" in text for text in finding.new.signatures)
                and "." not in finding.seam.name.partition(":")[2]
            )
            for each in finding.seam.dependencies:
                if each.patch and each.role in ("replaced", "built", "added") and _is_on(each.patch):
                    place = finding.new.place if is_definition else finding.seam.name
                    by_place[place].append((comparison, finding, each, each.patch))
    for rivals in by_place.values():
        for comparison, finding, dependency, patch in rivals:
            others = [
                other.id for *_, other in rivals if other.id != patch.id and _share_vendor(patch, other)
            ]
            if others:
                finding.verdict, finding.is_unfit, comparison.is_refused = "signature", True, True
                finding.refuse(f"{others[0]} replaces it too", [dependency])


def _is_on(patch: Patch) -> bool:
    return patch.enabled is True and not patch.condition.requires


def _share_vendor(patch: Patch, other: Patch) -> bool:
    ours, theirs = patch.condition.vendors, other.condition.vendors
    return ours is None or theirs is None or not set(ours).isdisjoint(theirs)
