"""`check` gets releases from an index on loopback, and refuses wheels that are damaged."""

import base64
import contextlib
import json
import random
import zipfile

import pytest

from dlpatch.drift.source.sources import open_source
from dlpatch.errors import SourceError
from dlpatch.index.wheels import MEMBER_LIMIT
from tests.support.processes import python
from tests.support.workshop import write_files, write_wheel

CORE = "def f(a): return a"


@pytest.fixture(autouse=True)
def locked(lock_once):
    lock_once('pack.watch("toy.core:f")', CORE)


def big_wheel(shop):
    files = {"toy/core.py": CORE, "toy/big.so": random.Random(0).randbytes(6 << 20), "toy/last.py": ""}
    return write_wheel(shop.wheels, "toy", "1.1", files, tag="cp39-cp39-manylinux2014_s390x")


def assert_one_line(done, message):
    assert (done.returncode, done.stderr.count("\n")) == (2, 1), done.stderr
    assert message in done.stderr


def test_only_the_python_files_are_fetched_and_only_once(shop, server):
    server.hashes = True
    size = big_wheel(shop).stat().st_size
    assert shop.check("toy==1.1").returncode == 0
    assert server.sent < size / 4
    requests = server.requests
    assert shop.check("Toy == 1.1").returncode == 0
    assert server.requests == requests + 1, "only the page tells whether the wheel is still the same"


@pytest.mark.parametrize("hashes", [True, False])
def test_a_wheel_that_is_published_again_is_read_again(shop, server, hashes):
    server.hashes = hashes
    shop.wheel("1.1", CORE)
    assert shop.check("toy==1.1").returncode == 0
    shop.wheel("1.1", "def f(a): return -a")
    assert shop.check("toy==1.1").returncode == 1


@pytest.mark.parametrize("html", [False, True])
def test_a_wheel_that_lacks_the_indexs_hash_is_refused_and_not_kept(shop, server, html):
    name = shop.wheel("1.1", CORE).name
    page = f'<a href="/files/{name}#sha256={"0" * 64}">x</a>'
    data = json.dumps({"files": [{"url": f"/files/{name}", "hashes": {"sha256": "0" * 64}}]})
    kind = "text/html" if html else "application/vnd.pypi.simple.v1+json"
    server.next_answers = [(200, {"Content-Type": kind}, page if html else data)]
    assert_one_line(shop.check("toy==1.1"), "does not have the sha256 hash")
    assert not list(shop.root.glob("cache/dlpatch/releases/*/*"))


def test_a_full_cache_is_named_with_its_variable(shop, server):
    write_wheel(
        shop.wheels, "toy", "1.1", {"toy/core.py": CORE, "toy/big.py": random.Random(0).randbytes(1 << 17)}
    )
    limit = "import resource, runpy; resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, 1 << 16))"
    script = f"{limit}; runpy.run_module('dlpatch', run_name='__main__')"
    done = python("-c", script, "check", "toy==1.1", "--pack", "acme", code=2, cwd=shop.root, **shop.env)
    assert "no space left for the cache" in done.stderr and "XDG_CACHE_HOME" in done.stderr


def test_an_index_of_html_pages_without_ranges(shop, server):
    big_wheel(shop)
    server.ranges, server.html = False, True
    assert shop.check("toy==1.1").returncode == 0
    assert sum(file.stat().st_size for file in shop.root.glob("cache/dlpatch/releases/*/*")) < 10_000


def test_a_bare_name_is_the_newest_final_release(shop, server):
    for version in ("1.2", "1.10", "2.0rc1"):
        shop.wheel(version, CORE)
    server.yanked.add(shop.wheel("1.11", CORE).name)
    assert shop.check("toy").stdout.startswith("toy 1.10 against")


@pytest.mark.slow
def test_the_old_code_for_a_diff_comes_from_the_index(shop, server):
    shop.wheel("1.1", "def f(a): return -a")
    assert "+    return -a" in shop.check("toy==1.1", XDG_CACHE_HOME=str(shop.root / "empty")).stdout


@pytest.mark.parametrize("way", ["pip.conf", "uv.toml", "UV_INDEX", "PIP_EXTRA_INDEX_URL", "PIP_FIND_LINKS"])
def test_the_users_settings_name_the_index(shop, server, monkeypatch, way):
    shop.env["PIP_INDEX_URL"] = (shop.root / "empty").as_uri()
    write_files(shop.root, {"pip.conf": f"[global]\nextra-index-url = {server.url}"})
    write_files(shop.root, {"uv.toml": f'[[index]]\nurl = "{server.url}"'})
    variables = {
        "pip.conf": {"PIP_CONFIG_FILE": "pip.conf", "XDG_CONFIG_DIRS": str(shop.root)},
        "uv.toml": {"UV_NO_CONFIG": "", "UV_CONFIG_FILE": "uv.toml"},
        "UV_INDEX": {way: f"own={server.url}"},
        "PIP_FIND_LINKS": {way: str(shop.wheels)},
    }
    monkeypatch.chdir(shop.root)
    for name, value in (shop.env | variables.get(way, {way: server.url})).items():
        if value is None:
            monkeypatch.delenv(name)
        else:
            monkeypatch.setenv(name, value)
    assert open_source("toy==1.0", ["toy"]).files.read("toy/core.py") == CORE.encode()


@pytest.mark.slow
def test_a_password_is_sent_and_never_shown(shop, server):
    server.authorization = "Basic " + base64.b64encode(b"me:s3cr@t").decode()
    assert_one_line(shop.check("toy==1.0"), "answered 401")
    url = server.url.replace("//", "//me:s3cr%40t@")
    assert shop.check("toy==1.0", PIP_INDEX_URL=url).returncode == 0
    assert "s3cr" not in shop.check("toy==7", PIP_INDEX_URL=url).stderr


def test_an_index_that_is_down_is_passed_over_with_a_warning(shop, server):
    server.stop()
    done = shop.check("toy", PIP_FIND_LINKS=str(shop.wheels))
    assert (done.returncode, "warning: Cannot reach" in done.stderr) == (0, True)


def test_it_works_without_a_cache(shop, server):
    done = shop.check("toy==1.0", XDG_CACHE_HOME=str(shop.lock_file))
    assert (done.returncode, "nothing is cached" in done.stderr) == (0, True)


@pytest.mark.slow
def test_any_damage_to_a_wheel_is_reported_or_harmless(shop):
    path, chance = shop.wheel("1.0", CORE), random.Random(0)
    sound = path.read_bytes()
    for _ in range(1500):
        content = bytearray(sound)
        content[chance.randrange(len(content))] = chance.randrange(256)
        path.write_bytes(content)
        with contextlib.suppress(SourceError):
            assert open_source(str(path), ["toy"]).files.read("toy/core.py") in (CORE.encode(), None)


@pytest.mark.slow
def test_no_network(shop, server):
    assert shop.check("toy==1.0").returncode == 0
    server.stop()
    assert shop.check("toy==1.0").returncode == 0
    assert_one_line(shop.check("toy==1.1"), f"Cannot reach {server.url}/toy/")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("toy==7", "no wheel of version 7"),
        ("toy==seven", "is not a version"),
        ("toy>=1", "is not name==version"),
        ("tyo", "no wheel of 'tyo'"),
        ("gone.whl", "that exists"),
        ("", "that exists"),
        ("wheels", "holds none of the engines"),
        ("acme.py", "not a wheel file"),
    ],
)
def test_an_unknown_source(shop, server, source, message):
    assert_one_line(shop.check(source), message)


def truncated(path):
    path.write_bytes(path.read_bytes()[:-40])


def corrupted(path):
    with zipfile.ZipFile(path) as wheel:
        start = wheel.getinfo("toy/core.py").header_offset + 45
    content = path.read_bytes()
    path.write_bytes(content[:start] + b"\xff" * 8 + content[start + 8 :])


def oversized(path):
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as wheel:
        wheel.writestr("toy/huge.py", b"#" * (MEMBER_LIMIT + 1))


@pytest.mark.parametrize("remote", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [(truncated, "damaged wheel"), (corrupted, "damaged wheel"), (oversized, "too large")],
)
def test_a_bad_wheel_is_refused_and_not_cached(shop, server, spoil, message, remote):
    spoil(wheel := shop.wheel("1.1", CORE))
    assert_one_line(shop.check("toy==1.1" if remote else wheel), message)
    assert not list(shop.root.glob("cache/dlpatch/releases/*/*"))


@pytest.mark.slow
def test_a_damaged_cache_is_fetched_again(shop, server):
    shop.check("toy==1.0")
    (cached,) = shop.root.glob("cache/dlpatch/releases/*/*")
    truncated(cached)
    assert shop.check("toy==1.0").returncode == 0
    corrupted(cached)
    assert_one_line(shop.check("toy==1.0"), "The cached copy is now removed")
    assert shop.check("toy==1.0").returncode == 0


@pytest.mark.slow
def test_what_was_read_is_cached_until_the_fetched_file_changes(shop, server):
    shop.wheel("1.1", "def f(a): return -a")
    first = shop.check("toy==1.1", "--json").stdout
    assert "return -a" in first
    (cache_file,) = shop.root.glob("cache/dlpatch/readings/*")
    kept = cache_file.read_text()
    for content in (kept, kept[:-9], "[]", kept.replace("def(a)", "def(planted)")):
        cache_file.write_text(content)
        assert shop.check("toy==1.1", "--json").stdout == first
    written = cache_file.stat().st_mtime_ns
    assert shop.check("toy==1.1", "--json").stdout == first and cache_file.stat().st_mtime_ns == written
    shop.wheel("1.1", CORE)
    assert shop.check("toy==1.1").returncode == 0


def test_no_member_is_written_as_a_file(shop, server):
    members = {"toy/core.py": CORE, "../../../../outside.py": "", str(shop.root / "outside.py"): ""}
    write_wheel(shop.wheels, "toy", "1.1", members)
    assert shop.check("toy==1.1").returncode == 0
    assert not list(shop.root.rglob("outside.py"))
