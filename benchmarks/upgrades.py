"""Counts the upgrades that would have run on the lock of the release before.

    python benchmarks/upgrades.py [ENGINE]

Each supported release is judged as at run time, with a lock and the patches of its predecessor alone. A patch
that was written for the newer release did not exist on the day, so it can neither help nor count.
"""

import argparse
from itertools import pairwise

from packaging.version import Version

from dlpatch.base.plugins import import_pack
from dlpatch.drift.compare import compare
from dlpatch.drift.dependencies import PackDependencies
from dlpatch.drift.lockfile import Lock, read_lock
from dlpatch.drift.source.reader import Reader
from dlpatch.drift.source.sources import open_source
from dlpatch.drift.source.syntax import reading_trees
from dlpatch.releases.catalogue import load_matrix


def main() -> None:
    engines = load_matrix().engines
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", nargs="?", default="lmdeploy", choices=engines)
    engine = parser.parse_args().engine
    pack = import_pack(f"dlpatch.engines.{engine}.pack").pack
    dependencies, lock = PackDependencies(pack), read_lock(pack)
    upgrades = list(pairwise(map(Version, engines[engine].releases)))
    ran = 0
    for old, new in upgrades:
        reader = Reader(open_source(f"{engine}=={new}", [engine]).files, engine)
        with reading_trees():
            result = compare(dependencies, Lock(engine, {old: lock.releases[old]}), reader, old)
        lost = "".join(f", without {feature.name}" for feature in result.refused_features)
        ran += not result.is_refused
        print(
            f"{old} to {new}: {'refused' if result.is_refused else 'runs' + lost}",
            *(f"{each.seam.name}: {each.problems[0].text}" for each in result.findings if each.problems),
            sep="\n    ",
        )
    print(f"{ran} of {len(upgrades)} upgrades would have run")


if __name__ == "__main__":
    main()
