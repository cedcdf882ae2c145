"""Versions compare by their release numbers."""

import pytest

from dlpatch.base.versions import VersionRange


@pytest.mark.parametrize("build", ["0.26.0", "0.26.0+empty", "0.26.0rc1", "0.26.0.dev4+gabc", "v0.26"])
def test_builds_count_as_their_release(build):
    assert build in VersionRange(">=0.26") and build in VersionRange("==0.26.0rc2")
    assert build not in VersionRange("<0.26") and build not in VersionRange(">=0.26.0.post1")


def test_post_releases_are_distinct_and_leave_no_gap():
    versions = ["0.4.3", "0.4.4", "0.4.4.post1", "0.4.4.post2.dev1", "0.4.4.post2", "0.4.5rc1"]
    for bound in versions:
        for version in versions:
            assert (version in VersionRange(f"<{bound}")) != (version in VersionRange(f">={bound}"))
    assert [version in VersionRange("==0.4.4") for version in versions].count(True) == 1
    assert "0.4.4.post1" in VersionRange("<0.4.4.post2")
