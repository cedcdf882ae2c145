"""Calls the routes of a server that the openai client does not know."""

import json
import urllib.error
import urllib.request

from tests.engines.harness.running.processes import EngineError


def post(server, route, key="none", **body):
    """Returns the JSON of the answer, if it has any. Raises `EngineError` with the text of a refusal."""
    request = urllib.request.Request(
        server.url + route,
        json.dumps(body).encode(),
        {"Content-Type": "application/json", "Authorization": f"Bearer {key}"},
    )
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
            return json.load(answer) if "json" in answer.headers.get("Content-Type", "") else None
    except urllib.error.HTTPError as error:
        with error:
            raise EngineError(f"{error.code}: {error.read().decode()}") from None
