"""A proxy that asks the decode node first, and the prefill node when its metaserver is called."""

import json
import threading
import uuid
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body, proxy = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.server
        if self.path == "/v1/metaserver":
            name, path, asked = proxy.requests[body["request_id"]]
            self._relay(proxy.prefill + path, name, asked | {"max_tokens": 1, "kv_transfer_params": body})
            return
        name = str(uuid.uuid4())
        proxy.requests[f"chatcmpl-{name}" if "messages" in body else f"cmpl-{name}-0"] = name, self.path, body
        params = {"do_remote_prefill": True, "metaserver": f"{proxy.url}/v1/metaserver"}
        self._relay(proxy.decode + self.path, name, body | {"kv_transfer_params": params})

    def log_message(self, *arguments):
        pass

    def _relay(self, url, name, body):
        try:
            answer = httpx.post(url, json=body, headers={"X-Request-Id": name}, timeout=120, trust_env=False)
        except httpx.TransportError:
            answer = httpx.Response(502, json={})
        self.send_response(answer.status_code)
        self.send_header("Content-Type", answer.headers["Content-Type"])
        self.end_headers()
        self.wfile.write(answer.content)


@contextmanager
def layerwise_proxy(prefill, decode):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as proxy:
        proxy.prefill, proxy.decode, proxy.requests = prefill, decode, {}
        proxy.url = f"http://127.0.0.1:{proxy.server_port}"
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
