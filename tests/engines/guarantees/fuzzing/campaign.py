"""Sends cases in waves beside an ordinary greedy request, and cuts each failure down to its cause."""

import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from tests.engines.guarantees.fuzzing import client, openapi
from tests.engines.guarantees.fuzzing.cases import Case, Space
from tests.engines.guarantees.fuzzing.judge import Judge
from tests.engines.harness.checks import compare
from tests.engines.harness.protocol import Sampling
from tests.engines.harness.text import random_prompt

WAVE = 16
NEIGHBOUR, NEIGHBOUR_TOKENS = random_prompt(21, "neighbour"), 12


class Campaign:
    """`start(anew)` returns the running server, or a new one. `own` is from `client.own_addresses`."""

    def __init__(self, start, dialect, own):
        self._start, self._dialect, self._own = start, dialect, own
        self.server = start(False)
        (self._document,) = client.send(self.server.url, "/openapi.json", method="GET").documents
        self.spaces = [Space(route, dialect.schema(self._document, route)) for route in dialect.routes]
        self._judge = Judge(self.server, dialect)
        self._neighbours = 0
        self.answered = self.refused = 0

    def unaccounted(self) -> list[str]:
        """Returns the fields and routes of which the dialect says nothing. None of them is ever sent."""
        dialect = self._dialect
        known = {one.path.partition("?")[0] for one in [*dialect.routes, *dialect.calls]}
        routes = openapi.changing_routes(self._document) - known - dialect.not_called.keys()
        return [*(f"{s.route.path} {name}" for s in self.spaces for name in s.unaccounted), *sorted(routes)]

    def listed(self) -> list[Case]:
        return [case for space in self.spaces for case in [*space.examples(), *space.contradictions()]]

    def each_value(self) -> list[Case]:
        return [case for space in self.spaces for case in space.each_value()]

    def drawn(self, seed, count) -> list[Case]:
        rng = random.Random(seed)
        return [rng.choice(self.spaces).draw(rng) for _ in range(count)]

    def run(self, cases, seed, most=10) -> list[str]:
        """Returns a report of each failure, and gives up after `most`."""
        cases, reports = random.Random(seed).sample(cases, len(cases)), {}
        for first in range(0, len(cases), WAVE):
            wave = cases[first : first + WAVE]
            faults, harm = self._try(wave)
            if harm:
                self._recover()
            suspects = [wave] if harm else [[case] for case, fault in zip(wave, faults, strict=True) if fault]
            for some in suspects:
                seen = harm or next(
                    fault for case, fault in zip(wave, faults, strict=True) if case is some[0] and fault
                )
                smallest, fault = self._smallest(some) or (some, f"Only beside other requests: {seen}")
                requests = "\n".join(f"POST {case.route.path} {_shown(case.body())}" for case in smallest)
                reports[requests] = f"{requests}\n    With seed {seed}: {fault}"
            if len(reports) >= most:
                break
        self.server.wait_until_cache_is_free()
        return list(reports.values())

    def call_other_routes(self) -> list[str]:
        """Makes each of the dialect's calls that this release has a route for. Returns the failures."""
        reports = []
        for call in self._dialect.calls:
            if call.path.partition("?")[0] not in self._document["paths"]:
                continue
            arguments = (self.server.url, call.path, call.body, self._own, call.method)
            (reply,), harm = self._beside_a_neighbour(lambda given: client.send(*given), [arguments])
            if call.refusal is None:
                is_right = reply.is_refusal or 200 <= reply.status < 300
            else:
                is_right = reply.is_refusal and call.refusal in reply.text
            if harm or not is_right:
                got = f"{reply.status} {reply.text[:300]}"
                reports.append(f"{call.method} {call.path} {_shown(call.body)}\n    got {got}. {harm or ''}")
            if harm:
                self._recover()
        return reports

    def _smallest(self, suspects):
        """Returns the smallest part of a suspect that fails alone, and its fault. Starts are dear."""
        for part in sorted((part for case in suspects for part in case.parts()), key=lambda c: len(c.drawn)):
            (fault,), harm = self._try([part])
            if harm:
                self._recover()
            if harm or fault:
                return [part], harm or fault
        return None

    def _try(self, wave):
        """Returns what is wrong with each reply or None, and what happened to the neighbour or None."""
        replies, harm = self._beside_a_neighbour(self._send, wave)
        faults = []
        for case, reply in zip(wave, replies, strict=True):
            self.answered += reply.status == 200
            self.refused += reply.is_refusal
            try:
                self._judge.check(case, reply, partial(self._choices_without, case))
                faults.append(None)
            except (AssertionError, LookupError, TypeError) as error:
                faults.append(f"{error!r}. The reply was {reply.status} {reply.text[:500]!a}")
        return faults, harm

    def _choices_without(self, case, name):
        # Two fields may need each other, so the needs of the needed fields are left out.
        fields = {**case.route.base, **case.route.fields[name].needs}
        reply = self._send(Case(replace(case.route, base=fields), {}))
        return case.route.choices(reply.documents, reply.is_stream) if reply.status == 200 else None

    def _send(self, case):
        model = {"model": self.server.name} if "model" in case.route.fields else {}
        return client.send(self.server.url, case.route.path, model | case.body(), self._own)

    def _beside_a_neighbour(self, send, items):
        """The neighbour is sent again and again: from before the first item until after the last."""
        done = threading.Event()
        with ThreadPoolExecutor(len(items) + 1) as threads:
            neighbour = threads.submit(self._be_a_neighbour, done)
            try:
                replies = list(threads.map(send, items))
            finally:
                done.set()
        try:
            compare.assert_all_greedy(self.server.model, neighbour.result(), self.server.dtype)
        except Exception as error:
            return replies, f"The neighbour failed: {error!r}\n{self.server.child.output()[-3000:]}"
        return replies, None

    def _be_a_neighbour(self, done):
        api, answers, is_last = self.server.endpoint("completions"), [], False
        while not is_last:
            is_last = done.is_set()
            self._neighbours += 1
            # A batch takes another path if any request in it wants logprobs.
            scored = self._neighbours % 3 == 0 and not api.driver.gap("logprobs", "completions")
            sampling = Sampling(NEIGHBOUR_TOKENS, logprobs=2 if scored else None)
            (completion,) = api.complete(NEIGHBOUR, sampling)
            assert len(completion.tokens) == NEIGHBOUR_TOKENS, completion
            answers.append((NEIGHBOUR, completion))
        return answers

    def _recover(self):
        self.server = self._start(True)


def _shown(body):
    def shortened(node):
        if isinstance(node, dict):
            return {key: shortened(value) for key, value in list(node.items())[:12]}
        if isinstance(node, (str, list)) and len(node) > 40:
            return f"{node[:3]}... ({len(node)} in all)"
        return list(map(shortened, node)) if isinstance(node, list) else node

    return json.dumps(shortened(body), default=str)
