"""Makes small real engines, wheels, packs and a package index in a temporary folder."""

import hashlib
import json
import os
import sys
import textwrap
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from tests.support.processes import ROOT, python, run


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(textwrap.dedent(text), encoding="utf-8")
    return root


def metadata_files(name, version, requires=(), tag="py3-none-any"):
    info = f"{name.replace('-', '_')}-{version}.dist-info"
    needs = "".join(f"Requires-Dist: {requirement}\n" for requirement in requires)
    return {
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}",
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: {tag}\n",
        f"{info}/RECORD": "",
    }


def write_wheel(folder, name, version, files, requires=(), tag="py3-none-any"):
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{name.replace('-', '_')}-{version}-{tag}.whl"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as wheel:
        for member, content in {**files, **metadata_files(name, version, requires, tag)}.items():
            wheel.writestr(member, textwrap.dedent(content) if isinstance(content, str) else content)
    return path


def verdicts(done):
    return {record["seam"]: record["verdict"] for record in json.loads(done.stdout)["seams"]}


class Workshop:
    """A workshop is a folder with the pack `acme` for the engine `toy`. It uses only a test's own indexes."""

    def __init__(self, root):
        self.root = root
        self.lock_file = root / "acme.lock"
        self.wheels = root / "wheels"
        # These are changes to the environment, in which None removes a variable.
        self.env = {name: None for name in os.environ if name.startswith(("PIP_", "UV_"))}
        self.env |= {
            "XDG_CACHE_HOME": str(root / "cache"),
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_INDEX_URL": (root / "no-index").as_uri(),
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",
            "UV_NO_CONFIG": "1",
            "NO_PROXY": "127.0.0.1",
            "NETRC": os.devnull,
            "PYTHON_KEYRING_BACKEND": "keyring.backends.null.Keyring",
            "DLPATCH_VENDOR": "cpu",
            "PYTHONPATH": os.pathsep.join([str(root / "site"), str(ROOT)]),
        }

    def pack(self, source, **modules):
        header = 'import dlpatch\npack = dlpatch.Pack("acme", engine="toy")\n'
        write_files(self.root, {"acme.py": header + textwrap.dedent(source)})
        write_files(self.root, {f"{name}.py": text for name, text in modules.items()})

    def wheel(self, version, core, **modules):
        return write_wheel(self.wheels, "toy", version, self._engine(core, modules))

    def install(self, version, core, **modules):
        for old in self.root.glob("site/*.dist-info"):
            old.rename(self.root / f"removed-{os.urandom(4).hex()}")
        # Python trusts bytecode whose source has the same size and was written in the same second.
        for old in self.root.glob("site/toy/**/*.pyc"):
            old.unlink()
        return write_files(self.root / "site", self._engine(core, modules) | metadata_files("toy", version))

    def dlpatch(self, *arguments, interpreter=sys.executable, **variables):
        """Runs the command, which may fail, but never with a traceback."""
        done = run(interpreter, "-m", "dlpatch", *arguments, code=None, cwd=self.root, **self.env | variables)
        assert "Traceback" not in done.stderr, done.stderr
        return done

    def lock(self, *sources, **variables):
        done = self.dlpatch("lock", *sources, "--pack", "acme", **variables)
        assert done.returncode == 0, done.stderr
        return done

    def check(self, *arguments, **variables):
        return self.dlpatch("check", *arguments, "--pack", "acme", **variables)

    def python(self, code, **variables):
        script = write_files(self.root, {"script.py": code}) / "script.py"
        return python(script, code=None, cwd=self.root, **self.env | variables)

    @staticmethod
    def _engine(core, modules):
        return {f"toy/{name}.py": text for name, text in {"__init__": "", "core": core, **modules}.items()}


class IndexServer(ThreadingHTTPServer):
    """Serves a folder of wheels on loopback, and counts the bytes that it sends."""

    def __init__(self, folder, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.folder, self.ranges, self.html, self.authorization = folder, True, False, None
        self.hashes = False
        self.yanked, self.sent, self.requests, self.logins = set(), 0, 0, []
        # Each of these serves one request in place of the index: a status with headers and perhaps a body,
        # or None to hang up.
        self.next_answers = []
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}/simple"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        self.server.logins.append(self.headers["Authorization"])
        _, kind, name, *_ = unquote(urlsplit(self.path).path).split("/")
        if self.server.authorization != self.headers["Authorization"]:
            self._send(401, b"")
        elif self.server.next_answers:
            if answer := self.server.next_answers.pop(0):
                status, headers, *body = answer
                self._send(status, "".join(body).encode(), headers)
        elif kind == "files":
            self._send_file((self.server.folder / name).read_bytes())
        else:
            self._send_page([path.name for path in self.server.folder.glob(f"{name.replace('-', '_')}-*")])

    def _send_page(self, names):
        if not names:
            self._send(404, b"")
        elif self.server.html:
            page = "".join(f'<a href="../../files/{name}#x">{name}</a>' for name in names)
            self._send(200, page.encode(), {"Content-Type": "text/html"})
        else:
            files = [{"url": f"/files/{name}", "yanked": name in self.server.yanked} for name in names]
            for file, name in zip(files, names if self.server.hashes else (), strict=False):
                file["hashes"] = {
                    "sha256": hashlib.sha256((self.server.folder / name).read_bytes()).hexdigest()
                }
            content_type = {"Content-Type": "application/vnd.pypi.simple.v1+json"}
            self._send(200, json.dumps({"files": files}).encode(), content_type)

    def _send_file(self, content):
        if self.server.ranges and self.headers["Range"]:
            start, end = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            self._send(
                206, content[start : end + 1], {"Content-Range": f"bytes {start}-{end}/{len(content)}"}
            )
        else:
            self._send(200, content)

    def _send(self, status, body, headers=None):
        self.server.sent += len(body)
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass
