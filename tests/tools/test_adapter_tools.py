"""The tools that hold the adapters against their engines notice a renamed member."""

from dataclasses import replace

import pytest

from tests.support.processes import ROOT, python

pytestmark = [pytest.mark.network, pytest.mark.slow, pytest.mark.torch]


def test_the_type_check_fails_on_a_rename():
    from packaging.version import Version

    from tools.adapters.releases import newest_sources
    from tools.adapters.renames import Renamed
    from tools.adapters.typecheck import missing_names

    (source,) = newest_sources(["lmdeploy"])
    changed = replace(source, version=Version("0"), files=Renamed(source.files, "kv_seqlens"))
    assert any("kv_seqlens" in line for line in missing_names(changed, ROOT / "dlpatch/engines/lmdeploy"))


def test_check_notices_a_sample_of_renames():
    assert "3 of 3" in python("-m", "tools.adapters.renames", "lmdeploy", "--sample", "3").stdout
