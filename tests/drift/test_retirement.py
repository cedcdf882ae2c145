"""`dlpatch matrix` lists the patches that would go when an old release leaves its support window."""

import json
from types import SimpleNamespace

import pytest
from packaging.specifiers import SpecifierSet

from dlpatch.base.versions import VersionRange
from dlpatch.drift.retirement import as_text, retirements
from dlpatch.packs.patch import Condition, Patch, Target
from dlpatch.releases.catalogue import Engine, Matrix, Window, load_matrix
from tests.support.processes import dlpatch, python

TOY = Engine("toy", Window(size=4, oldest="1.0"), {v: {} for v in ("1.0", "1.1", "2.0", "2.1")}, {})

# It declares one more workaround, because those of today all apply to the newest releases.
WITH_AN_OLD_WORKAROUND = """
from _dlpatch_entry import passive_import
passive_import()
from dlpatch.cli.main import main
from dlpatch.releases.catalogue import load_matrix
from dlpatch.vendors import registry
import importlib

module = next(filter(None, (registry.load(name).workarounds.get("sglang") for name in registry.BUILT_IN)))
pack = importlib.import_module(module).pack
versions = "==" + load_matrix().engines["sglang"].window.oldest
pack.replace("sglang:f", name="old", versions=versions, reason="Why.", remove_when="Soon.")(lambda: 0)
main(["matrix"])
"""


def packs(versions, engine="toy"):
    condition = Condition(VersionRange(versions) if versions else None)
    patch = Patch("acme.old", "wrap", Target("toy", "f"), None, engine, "acme", "Why.", condition, "Soon.")
    return [SimpleNamespace(engine=engine, patches=[patch])]


@pytest.mark.parametrize(
    ("versions", "last_release"),
    [
        ("<1.1", "1.0"),
        ("<2", "1.1"),
        (">=1.1,<2.1", "2.0"),
        ("!=2.0,<2.1", "1.1"),
        ("<3", None),
        (">=1.1", None),
        ("!=2.1", None),
        (None, None),
    ],
)
def test_a_patch_goes_with_the_last_release_that_needs_it(versions, last_release):
    found = [retirement.version for retirement in retirements(TOY, packs(versions)) if retirement.patches]
    assert found == ([last_release] if last_release else [])


def test_the_text_says_when_a_release_leaves():
    matrix = Matrix("2.0.0", [], {"toy": TOY}, [])
    assert as_text(matrix, packs("<2") + packs("<1.1", engine="other")).splitlines() == [
        "The support window of toy holds the newest 4 releases, and none older than 1.0.",
        "  1.1 leaves it after 2 more releases. These patches would go with it:",
        "    acme.old (<2) on toy:f",
        "      remove when: Soon.",
    ]


def test_the_real_packs():
    windows = json.loads(dlpatch("matrix", "--json", DLPATCH_PACKS="no_such_pack").stdout)["windows"]
    assert [window["engine"] for window in windows] == list(load_matrix().engines)
    listed = set()
    for window in windows:
        releases = list(load_matrix().engines[window["engine"]].releases)
        assert [retirement["version"] for retirement in window["retirements"]] == releases[:-1]
        for retirement in window["retirements"]:
            for patch in retirement["patches"]:
                assert list(SpecifierSet(patch["versions"]).filter(releases))[-1] == retirement["version"]
                listed.add((retirement["version"], patch["target"]))
    assert listed >= {
        ("0.11.1", "lmdeploy.pytorch.paging.seq_states.states:MigrationDoneState.activate"),
        ("0.17.0", "lmdeploy.pytorch.engine.cache_engine:CacheEngine.allocate_caches"),
        ("0.5.21", "sglang.srt.mem_cache.allocator.paged:alloc_extend_kernel"),
        ("0.5.23", "sglang.srt.sampling.sampling_batch_info:SamplingBatchInfo.merge_batch"),
    }


def test_the_workarounds_of_vendors_are_listed_too():
    oldest = load_matrix().engines["sglang"].window.oldest
    text = python("-c", WITH_AN_OLD_WORKAROUND).stdout
    assert f"_sglang.old (=={oldest}) on sglang:f\n      remove when: Soon.\n" in text
