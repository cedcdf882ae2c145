"""Requests to an index on loopback use the user's logins, certificates, proxy and time limit."""

import base64
import json
import os
import shutil
import socket
import ssl

import pytest
from packaging.version import Version

from dlpatch.errors import NetworkError, SourceError
from dlpatch.index.client import Index
from dlpatch.index.download import copy_members, fetch_sources
from dlpatch.index.settings import IndexSettings, read_settings
from tests.support.processes import python, run
from tests.support.workshop import IndexServer, write_files, write_wheel


@pytest.fixture(autouse=True)
def wheel(shop, monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("NETRC", str(shop.root / "netrc"))
    # After a 401, unearth would ask the keyring of the person who runs the tests.
    monkeypatch.setattr("unearth.auth.KEYRING_DISABLED", True)
    return shop.wheel("1.0", "")


@pytest.fixture
def other_server(shop):
    server = IndexServer(shop.wheels)
    yield server
    server.stop()


def index(url, **options):
    return Index(IndexSettings({"index-url": url} | {k.replace("_", "-"): v for k, v in options.items()}))


def versions(url, **options):
    return [str(link.version) for link in index(url, **options).wheels("toy")]


def require_login(server, login):
    server.authorization = "Basic " + base64.b64encode(login.encode()).decode()


def with_login(url, login):
    return url.replace("//", f"//{login}@")


@pytest.mark.parametrize(("written", "sent"), [("me:s3cr%40t", "me:s3cr@t"), ("s3cret", "s3cret:")])
def test_a_login_in_the_address_serves_pages_and_files(server, tmp_path, written, sent):
    require_login(server, sent)
    logged_in = index(with_login(server.url, written))
    copy_members(logged_in, logged_in.wheel("toy", None), bool, tmp_path / "copy.zip")
    require_login(server, "someone:else")
    with pytest.raises(NetworkError, match="answered 401") as refusal:
        logged_in.wheels("other")
    assert "s3cr" not in f"{refusal.value} {logged_in}"


def test_a_login_in_netrc(shop, server):
    require_login(server, "me:s3cret")
    write_files(shop.root, {"netrc": "machine 127.0.0.1 login me password s3cret"})
    (shop.root / "netrc").chmod(0o644)
    assert versions(server.url) == ["1.0"]


def test_a_damaged_netrc_is_not_quoted(shop, server):
    write_files(shop.root, {"netrc": "machine 127.0.0.1 login me password two s3cret"})
    shop.pack('pack.watch("toy.core:f")')
    done = shop.check("toy==1.0", NETRC=shop.root / "netrc")
    assert server.requests and "s3cret" not in done.stderr


def test_a_redirect_keeps_the_login_only_for_the_same_server(server, other_server):
    require_login(server, "me:s3cret")
    # The other server answers 401 to any request that has a login.
    for target in (server, other_server):
        server.next_answers = [(308, {"Location": f"{target.url}/toy/"})]
        assert versions(with_login(server.url, "me:s3cret")) == ["1.0"]
    assert other_server.requests == 1


def test_a_server_that_refuses_after_a_redirect_does_not_get_the_login_later(server, other_server):
    require_login(server, "me:s3cret")
    require_login(other_server, "someone:else")
    server.next_answers = [(302, {"Location": f"{other_server.url}/toy/"})]
    both = index(with_login(server.url, "me:s3cret"), extra_index_url=other_server.url)
    assert [str(link.version) for link in both.wheels("toy")] == ["1.0"]
    assert other_server.logins[:2] == [None, None] and not any(other_server.logins)


def test_a_redirect_to_a_local_file_is_not_followed(shop, server, wheel):
    page = write_files(shop.root, {"page.html": f'<a href="{wheel.name}">toy</a>'}) / "page.html"
    server.next_answers = [(302, {"Location": page.as_uri()})]
    with pytest.raises(NetworkError, match="Cannot reach"):
        versions(server.url)


@pytest.mark.parametrize("option", ["extra_index_url", "find_links"])
@pytest.mark.parametrize(
    "start",
    [
        *("http://me:s3cr/et@", "http://me:s3cr#et@", "http://me:s3cr?et@", "http://me:s3cr et@"),
        *("http://me:[s3cret]@", "http://me:123/s3cret@", "http://me:x@s3cr/et@", "http://s3cr/et@"),
        *("me:s3cret@", "my_name:s3cr/et@", "s3cret@", "http:/me:s3cret@"),
    ],
)
def test_a_malformed_login_is_refused_before_any_request_and_not_shown(server, start, option):
    with pytest.raises(SourceError, match="is malformed") as refusal:
        index(server.url, **{option: server.url.replace("http://", start)})
    assert "s3cr" not in str(refusal.value)


@pytest.mark.parametrize("end", ["/s3cret@view", "/toy/?token=s3cret", "/toy/?token=s3cret&for=me@home"])
def test_what_may_be_a_secret_in_a_valid_address_is_not_shown(server, end):
    server.next_answers = [(403, {})]
    links = index(server.url, no_index="1", find_links=server.url + end)
    with pytest.raises(NetworkError, match="answered 403") as refusal:
        links.wheels("toy")
    assert "s3cret" not in f"{refusal.value} {links}"


def test_indexes_that_are_shown_alike_have_their_own_caches(server):
    first, second = (index(f"{server.url}/{feed}@view") for feed in ("first", "second"))
    assert first.cache_key != second.cache_key
    assert index(with_login(server.url, "me:new")).cache_key == index(server.url).cache_key


@pytest.mark.parametrize("login", ["me:s3cret", "me:s3cr/et", "me:[s3cret]"])
def test_a_login_in_a_link_or_a_redirect_is_not_shown(server, other_server, wheel, tmp_path, login):
    require_login(other_server, "someone:else")
    address = with_login(f"{other_server.url}/{wheel.name}", login)
    for answers in ([(200, {}, f'<a href="{address}">toy</a>')], [(302, {"Location": address})] * 3):
        server.next_answers, plain = answers, index(server.url)
        with pytest.raises(SourceError) as refusal:
            copy_members(plain, plain.wheel("toy", None), bool, tmp_path / "copy.zip")
        assert "s3cr" not in str(refusal.value)


def test_a_comma_is_part_of_a_password(shop, server):
    require_login(server, "me:s3cr,et")
    shop.pack('pack.watch("toy.core:f")')
    done = shop.check("toy==7", UV_EXTRA_INDEX_URL=with_login(server.url, "me:s3cr,et"))
    assert "The nearest versions are 1.0" in done.stderr and "s3cr" not in done.stderr


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("index-url = https://me:s3cret@127.0.0.1", "line 1 comes before any section"),
        ("[global]\ns3cret@127.0.0.1", "line 2 is not `name = value`"),
        ("[global]\ns3cret@127.0.0.1:1\ns3cret@127.0.0.1:2", "line 3 repeats a name"),
    ],
)
def test_a_damaged_pip_conf_is_not_quoted(shop, monkeypatch, text, fault):
    monkeypatch.setenv("PIP_CONFIG_FILE", str(write_files(shop.root, {"pip.conf": text}) / "pip.conf"))
    with pytest.raises(SourceError, match=f"pip.conf \\({fault}") as refusal:
        read_settings()
    assert "s3cret" not in str(refusal.value)


@pytest.mark.parametrize("attribute", ["data-yanked", 'data-yanked=""', 'data-yanked = "why"', ""])
def test_a_yanked_file_needs_no_reason(server, wheel, attribute):
    server.next_answers = [(200, {}, f'<a href="{wheel.name}" {attribute}>toy</a>')]
    assert index(server.url).wheel("toy", None).yanked == bool(attribute)


def test_an_odd_upload_time_does_not_matter(server, wheel):
    page = json.dumps({"files": [{"url": wheel.name, "upload-time": "2025-01-02 03:04:05 UTC"}]})
    server.next_answers = [(200, {"Content-Type": "application/json"}, page)]
    assert versions(server.url) == ["1.0"]


def test_server_errors_and_lost_connections_are_tried_three_times(server):
    server.next_answers = [(503, {}), None]
    assert versions(server.url) == ["1.0"]
    server.next_answers = [(503, {})] * 3
    with pytest.raises(NetworkError, match="answered 503"):
        versions(server.url)
    assert server.requests == 6


def test_a_server_that_does_not_answer_meets_the_time_limit():
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(NetworkError, match="timed out"):
        versions(f"http://127.0.0.1:{silent.getsockname()[1]}/simple", timeout="0.1")


def test_a_page_that_is_not_an_index_is_named(server):
    server.next_answers = [(200, {"Content-Type": "application/json"})]
    with pytest.raises(SourceError, match="/toy/ is not a page of a package index"):
        versions(server.url)


def after_the_page(server, monkeypatch, tmp_path, *answers):
    """Fetches toy's source, with these answers to the first requests for the wheel."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    page = (200, {"Content-Type": "text/html"}, '<a href="/files/toy-1.0-py3-none-any.whl">x</a>')
    server.next_answers = [page, *answers]
    return fetch_sources(index(server.url), "toy", Version("1.0"))


def test_a_short_range_is_an_error(server, monkeypatch, tmp_path):
    with pytest.raises(NetworkError, match=r"sent 0 bytes of toy-1\.0-py3-none-any\.whl, not"):
        after_the_page(server, monkeypatch, tmp_path, *[(206, {"Content-Range": "bytes 0-0/9000000"})] * 2)


@pytest.mark.parametrize("size", ["*", "real"])
def test_a_server_may_stop_serving_ranges_or_not_know_the_size(shop, server, monkeypatch, tmp_path, size):
    path = write_wheel(shop.wheels, "toy", "1.0", {"toy/a.py": "a = 1", "toy/b.so": os.urandom(2 << 20)})
    server.ranges, size = False, size.replace("real", str(path.stat().st_size))
    wheel = after_the_page(server, monkeypatch, tmp_path, (206, {"Content-Range": f"bytes 0-0/{size}"}, "P"))
    assert wheel.read("toy/a.py") == b"a = 1"


def test_a_rate_limit_is_waited_for(server, monkeypatch):
    monkeypatch.setattr("time.sleep", (waits := []).append)
    server.next_answers = [(429, {"Retry-After": "7"})]
    assert (versions(server.url), waits) == (["1.0"], [7])


def test_two_indexes_on_one_host_have_their_own_tokens(server):
    require_login(server, "me:second")
    server.next_answers = []
    first, second = (with_login(server.url, f"me:{name}") + name for name in ("first", "second"))
    assert versions(first, extra_index_url=second) == ["1.0"]
    assert len(set(server.logins)) == 2


def test_a_release_for_other_pythons_does_not_install_here(server):
    page = '<a href="/files/toy-1.0-py3-none-any.whl" data-requires-python="&gt;=4">x</a>'
    server.next_answers = [(200, {"Content-Type": "text/html"}, page)]
    assert [link.installs_here for link in index(server.url).wheels("toy")] == [False]


def test_all_proxy_is_used(server, other_server, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", f"http://127.0.0.1:{other_server.server_port}")
    assert (versions(server.url), server.requests) == (["1.0"], 0)


def test_uvs_flat_and_named_indexes(shop, server, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
        monkeypatch.delenv(name)
    require_login(server, "me:s3cret")
    variables = {"UV_INDEX_OURS_USERNAME": "me", "UV_INDEX_OURS_PASSWORD": "s3cret", "PIP_TIMEOUT": "60.0"}
    for name, value in (
        variables | {"PIP_CONFIG_FILE": os.devnull, "UV_CONFIG_FILE": shop.root / "uv.toml"}
    ).items():
        monkeypatch.setenv(name, str(value))
    for table in (f'name = "ours"\nurl = "{server.url}"', f'url = "{shop.wheels}"\nformat = "flat"'):
        write_files(shop.root, {"uv.toml": f"[[index]]\ndefault = true\n{table}"})
        assert [str(link.version) for link in Index(read_settings()).wheels("toy")] == ["1.0"]
    assert read_settings().uv_environment()["UV_HTTP_TIMEOUT"] == "60"


@pytest.mark.parametrize("options", [{}, {"trusted_host": "127.0.0.1"}])
def test_pips_proxy_is_used(server, other_server, options):
    proxy = f"127.0.0.1:{other_server.server_port}"
    assert versions(server.url, proxy=proxy, **options) == ["1.0"]
    assert (server.requests, other_server.requests) == (0, 1)


@pytest.mark.parametrize("in_pips_settings", [False, True])
def test_no_proxy_is_obeyed(server, other_server, monkeypatch, in_pips_settings):
    proxy = f"http://127.0.0.1:{other_server.server_port}"
    monkeypatch.setenv("HTTP_PROXY", proxy)
    options = {"proxy": proxy} if in_pips_settings else {}
    for exceptions in ("[::1],fd00::/8", "[::1],fd00::/8,127.0.0.1"):
        monkeypatch.setenv("NO_PROXY", exceptions)
        assert versions(server.url, **options) == ["1.0"]
    assert (server.requests, other_server.requests) == (1, 1)


def test_a_socks_proxy_for_other_hosts_does_not_matter(server, other_server, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", f"socks5://127.0.0.1:{other_server.server_port}")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    assert versions(server.url) == ["1.0"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"proxy": "ftp://s3cret@127.0.0.1"}, "proxy settings cannot be used"),
        ({"cert": "no-such-file"}, "cert, client-cert or timeout"),
        ({"timeout": "soon"}, "cert, client-cert or timeout"),
    ],
)
def test_a_setting_that_cannot_be_used_is_named(server, options, message):
    with pytest.raises(SourceError, match=message) as refusal:
        versions(server.url, **options)
    assert "s3cret" not in str(refusal.value)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_a_certificate_is_verified_unless_the_host_is_trusted(shop):
    key, certificate = shop.root / "key.pem", shop.root / "certificate.pem"
    command = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -subj /CN=index"
    run(*command.split(), "-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    server = IndexServer(shop.wheels, tls=context)
    try:
        with pytest.raises(NetworkError, match="CERTIFICATE_VERIFY_FAILED"):
            versions(server.url)
        assert versions(server.url, cert=str(certificate)) == ["1.0"]
        run("openssl", "rehash", shop.root, code=None)
        assert versions(server.url, cert=str(shop.root)) == ["1.0"]
        assert versions(server.url, trusted_host="127.0.0.1") == ["1.0"]
    finally:
        server.stop()


def test_local_folders_and_pages(shop, wheel):
    write_wheel(shop.root / "feed@local", "toy", "2.0", {})
    write_files(shop.root, {"simple/toy/index.html": f'<a href="../../wheels/{wheel.name}#sha256=0">toy</a>'})
    places = f"{shop.root / 'feed@local'} {shop.root / 'gone'}"
    links = index((shop.root / "simple").as_uri(), find_links=places).wheels("toy")
    assert [(str(link.version), link.local_path.is_file()) for link in links] == [
        ("2.0", True),
        ("1.0", True),
    ]


def test_the_settings_and_a_cached_release_need_no_http_library():
    modules = "dlpatch.index.settings, dlpatch.index.download"
    python("-c", f"import sys, {modules}; assert not {{'unearth', 'httpx2'}} & sys.modules.keys()")
