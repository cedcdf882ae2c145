"""Lock files are written in one format, and read back whole."""

import difflib
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from packaging.version import Version

from dlpatch.drift.lockfile import Lock, Record, read_lock
from dlpatch.errors import LockError

FORMAT_1 = """\
# Written by `dlpatch lock`. An entry holds from its release on; what it leaves out is as before.
format = 1
engine = "toy"
releases = [
    "1.9",
    "1.10",
    "2.0",
]

["toy.a:f"]
"1.9" = { code = "aa", signature = "def(x='y')" }
"1.10" = { code = "bb" }
"2.0" = "unused"

["toy.b:C"]
"1.9" = "missing"
"2.0" = { code = "cc", signature = "class()", also_in = ["toy.c"] }
"""
TEXT = f"""\
# Written by `dlpatch lock`. What the entries of a release leave out is as in its base.
format = 2
engine = "toy"
releases = [
    {{ version = "1.9" }},
    {{ version = "1.10", base = "1.9" }},
    {{ version = "2.0", base = "1.10" }},
]
{FORMAT_1[FORMAT_1.index('["toy.a:f"]') - 1 :]}
["end of lock"]
"""
LOCK = Lock(
    "toy",
    {
        Version("2.0"): {"toy.b:C": Record("found", ("class()",), "cc", ("toy.c",))},
        Version("1.9"): {"toy.b:C": Record("missing"), "toy.a:f": Record("found", ("def(x='y')",), "aa")},
        Version("1.10"): {"toy.b:C": Record("missing"), "toy.a:f": Record("found", ("def(x='y')",), "bb")},
    },
)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lock")

    def read(content):
        (folder / "acme.lock").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_lock(
            SimpleNamespace(name="acme", engine="toy", module="acme", file=str(folder / "acme.py"))
        )

    return read


def test_a_lock_is_sorted_and_lists_only_changes():
    assert LOCK.text() == TEXT


def test_a_release_with_the_same_seams_adds_one_line():
    longer = Lock("toy", {**LOCK.releases, Version("2.1"): LOCK.releases[Version("2.0")]})
    changes = [
        line for line in difflib.ndiff(TEXT.splitlines(), longer.text().splitlines()) if line[0] != " "
    ]
    assert changes == ['+     { version = "2.1", base = "2.0" },']


@pytest.mark.parametrize(
    "saved", [TEXT, "\ufeff" + TEXT, TEXT.replace("\n", "\r\n"), TEXT.strip(), FORMAT_1], ids=range(5)
)
def test_a_lock_survives_editors(read, saved):
    assert read(saved) == LOCK


RECORDS = st.sampled_from([Record("missing"), Record("unresolved")]) | st.builds(
    Record,
    st.just("found"),
    st.sampled_from([("value",), ("def(a='\"\\\\')",), ("def(é)", "async def()")]),
    st.sampled_from(["", "aa", "bb"]),
    st.sampled_from([(), ("toy.x",)]),
)
RELEASES = st.dictionaries(st.sampled_from(["toy:a", "toy.b", "toy:é"]), RECORDS)


@settings(derandomize=True, deadline=None, database=None)
@given(st.dictionaries(st.sampled_from(["1", "1.0.post1", "1.2", "1.10"]).map(Version), RELEASES, min_size=1))
def test_what_is_written_is_read_back(read, releases):
    assert read(Lock("toy", releases).text()) == Lock("toy", releases)


@pytest.mark.parametrize(
    "content",
    [
        "",
        b"\xff\xfe\x00",
        TEXT[:-20],
        "<<<<<<< HEAD\n" + TEXT,
        TEXT.replace('"toy"', '"other"'),
        TEXT.replace("format = 2", 'format = "one"'),
        TEXT.replace('    { version = "1.10", base = "1.9" },\n', ""),
        TEXT.replace('"unused"', "3"),
        TEXT.replace("def(x='y')", "def(x="),
        TEXT.replace(', signature = "class()"', ""),
        TEXT.replace('code = "bb"', 'cod = "bb"'),
    ],
    ids=range(11),
)
def test_a_damaged_lock_is_named(read, content):
    with pytest.raises(LockError, match=r"acme\.lock is damaged"):
        read(content)


def test_a_newer_format_asks_for_a_newer_dlpatch(read):
    with pytest.raises(LockError, match=r"has format 3.*Upgrade dlpatch"):
        read(TEXT.replace("format = 2", "format = 3"))
