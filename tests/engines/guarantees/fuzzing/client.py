"""Sends any JSON to a server, also what the openai client would not, and reads the reply."""

import functools
import http.client
import http.server
import json
import tempfile
import threading
import urllib.parse
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.engines.guarantees.fuzzing.dialect import Own

TIMEOUT = 120  # seconds of silence; only a hang takes this long
ADMIN_KEY = "suite"
_HEADERS = {"Content-Type": "application/json", "Authorization": f"Bearer {ADMIN_KEY}"}


@dataclass(frozen=True)
class Reply:
    status: int  # a stream has the status of its error, if it has one; 0 stands for no whole reply
    text: str
    documents: list
    is_stream: bool = False

    @property
    def is_refusal(self):
        return 400 <= self.status < 500


def send(url, path, body=None, own=None, method="POST") -> Reply:
    """`own` gives the value of each `Own` in the body."""
    connection = http.client.HTTPConnection(urllib.parse.urlsplit(url).netloc, timeout=TIMEOUT)
    data = None if body is None else json.dumps(body, default=lambda placeholder: own[placeholder])
    try:
        connection.request(method, path, data, _HEADERS)
        response = connection.getresponse()
        text = response.read().decode(errors="replace")
    except (OSError, http.client.HTTPException) as error:
        return Reply(0, repr(error), [])
    finally:
        connection.close()
    kind = response.getheader("Content-Type", "")
    if "ndjson" in kind:
        return Reply(response.status, text, list(map(json.loads, text.splitlines())))
    if "event-stream" not in kind:
        return Reply(response.status, text, [json.loads(text)] if "json" in kind and text else [])
    events = [line.removeprefix("data:").strip() for line in text.split("\n") if line.startswith("data:")]
    documents = [json.loads(event) for event in events if event != "[DONE]"]
    errors = [document["error"] for document in documents if document.get("error")]
    codes = [error.get("code") if isinstance(error, dict) else None for error in errors]
    # SGLang's native route gives the status as the reason why the answer ended.
    endings = [document.get("meta_info", {}).get("finish_reason") or {} for document in documents]
    codes += [ending["status_code"] for ending in endings if "status_code" in ending]
    return Reply(next((code or 500 for code in codes), response.status), text, documents, is_stream=True)


@contextmanager
def own_addresses():
    """Gives a value for each `Own`: a folder with a picture, which is served on loopback."""
    from PIL import Image

    with tempfile.TemporaryDirectory(prefix="dlpatch-requests-") as folder:
        Image.new("RGB", (28, 28)).save(picture := f"{folder}/picture.png")
        (empty := Path(folder, "empty")).mkdir()
        handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
        with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as files:
            threading.Thread(target=files.serve_forever, args=[0.05], daemon=True).start()
            host, port = files.server_address
            try:
                yield {
                    Own.HOST: host,
                    Own.PORT: port,
                    Own.IMAGE_URL: f"http://{host}:{port}/picture.png",
                    Own.IMAGE_FILE: picture,
                    Own.EMPTY_FOLDER: str(empty),
                }
            finally:
                files.shutdown()
