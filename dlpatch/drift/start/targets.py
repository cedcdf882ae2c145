"""Finds the patches of a pack without a lock that would fail, from the installed engine's source."""

from collections.abc import Iterator

from dlpatch.base.modules import within
from dlpatch.drift.compatibility import why_unfit
from dlpatch.drift.seams import ROLES_OF_PATCHES, Dependency, Seam
from dlpatch.drift.source.files import FolderFiles
from dlpatch.drift.source.reader import Reader
from dlpatch.drift.source.syntax import reading_trees
from dlpatch.drift.start.verdict_cache import import_roots
from dlpatch.errors import PatchError, patch_error, suggestion
from dlpatch.packs.patch import Patch

__all__ = ["target_errors"]


def target_errors(engine: str, patches: list[Patch], ids: set[str]) -> list[PatchError]:
    """Returns the error that each patch with one of the ids will raise when its module is imported.

    Raises SourceError.
    """
    with reading_trees():
        return list(_errors(Reader(FolderFiles(import_roots(engine)), engine), patches, ids))


def _errors(reader: Reader, patches: list[Patch], ids: set[str]) -> Iterator[PatchError]:
    # These give a name or a class other members than the source shows.
    made = {str(patch.target) for patch in patches if patch.kind != "wrap"}
    for patch in (patch for patch in patches if patch.id in ids):
        name = str(patch.target)
        if patch.kind not in ("wrap", "replace", "build") or not within(patch.target.module, patch.engine):
            continue
        if name.rpartition(".")[0] in made or (patch.kind == "wrap" and name in made):
            continue
        dependency = Dependency(ROLES_OF_PATCHES[patch.kind], patch.site, patch=patch)
        reading = reader.read(name)
        problem = None
        if reading.state == "missing":
            while ":" in (owner := name.rpartition(".")[0]) and reader.read(owner).state == "missing":
                name = owner
            problem = (
                f"The engine has no {name}{suggestion(Seam(name, []).last_name, reader.names_beside(name))}."
            )
        elif reading.state == "found" and (reason := why_unfit(Seam(name, [dependency]), dependency, reader)):
            problem = f"It does not fit, because {reason}."
        if problem:
            yield patch_error(
                [patch.id], patch.target, problem, "Correct the patch, or give it a versions= range."
            )
