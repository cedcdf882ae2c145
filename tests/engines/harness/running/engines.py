"""An engine that has started: offline in a child, or as a server."""

import contextlib
import os
import signal
import time
import urllib.request
from functools import cached_property

from tests.engines.harness import text
from tests.engines.harness.protocol import Completion, Request, Sampling
from tests.engines.harness.running.processes import TIMEOUT, EngineError


class Running:
    def __init__(self, driver, options, child, observed):
        self.driver = driver
        self.options = options
        self.model = options.model
        self.child = child
        self.observed = observed

    @cached_property
    def dtype(self) -> str:
        dtype = self.observed.dtype()
        assert self.options.dtype in (None, dtype), f"asked for {self.options.dtype}, and got {dtype}"
        return dtype

    def is_alive(self) -> bool:
        return self.child.process.poll() is None


class Offline(Running):
    interface = "offline"

    def generate(self, requests: list[Request], timeout=TIMEOUT) -> list[list[Completion]]:
        return self.child.call("generate", requests, timeout=timeout)

    def run(self, function, *arguments):
        """Calls `function(engine, *arguments)` in the child, which imports the function by its name."""
        return self.child.call("run", function, arguments)

    def prompt(self, words: list[int]) -> list[int]:
        return words

    def complete(self, words: list[int], sampling: Sampling) -> list[Completion]:
        return self.generate([Request(words, sampling)])[0]

    def prompt_logprobs(self, words):
        return self.complete(words, Sampling(max_tokens=1, prompt_logprobs=1))[0].prompt_logprobs


class Server(Running):
    def __init__(self, driver, options, child, observed, port):
        import openai

        super().__init__(driver, options, child, observed)
        self.url = f"http://127.0.0.1:{port}"
        child.wait_for(self._is_healthy, "the server answered")
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0, timeout=TIMEOUT)
        self.name = self.client.models.list().data[0].id
        self._reserve = 0
        if driver.cache_in_use_counts_a_reserve:
            child.wait_for(self.cache_in_use, "the cache's metric was updated")
            self._reserve = self.cache_in_use()

    def endpoint(self, interface):
        return Endpoint(self, interface)

    def cache_in_use(self):
        return self.driver.cache_in_use(self.url) - self._reserve

    def wait_until_cache_is_free(self):
        self.child.wait_for(lambda: time.sleep(0.3) or not self.cache_in_use(), "the cache was free", 120)

    def press_control_c(self):
        """Signals the whole process group, as a terminal does."""
        self.child.processes()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.child.process.pid, signal.SIGINT)

    def _is_healthy(self):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with direct.open(f"{self.url}/health", timeout=60):
                return True
        except OSError:
            time.sleep(0.5)
            return False


class Endpoint:
    """A server's "chat" or "completions" through the openai client, in the same shape as `Offline`."""

    def __init__(self, server, interface):
        self.server = server
        self.interface = interface
        self.is_chat = interface == "chat"
        self.driver = server.driver
        self.model = server.model

    @property
    def dtype(self):
        return self.server.dtype

    def prompt(self, words):
        """Returns the tokens that the model gets for `words`."""
        return text.chat_prompt(self.model, self._messages(words)) if self.is_chat else words

    def create(self, words, sampling, stream=False, **fields):
        client, name = self.server.client, self.server.name
        body = self.driver.request_body(sampling, self.is_chat) | fields
        if self.is_chat:
            messages = self._messages(words)
            return client.chat.completions.create(
                model=name, messages=messages, stream=stream, extra_body=body
            )
        prompt = text.decode(self.model, words)
        return client.completions.create(model=name, prompt=prompt, stream=stream, extra_body=body)

    def complete(self, words, sampling, **fields) -> list[Completion]:
        with _refusals_as_errors():
            answer = self.create(words, sampling, **fields)
        return [
            self._completion(choice.message.content if self.is_chat else choice.text, choice)
            for choice in answer.choices
        ]

    def stream(self, words, sampling) -> Completion:
        with _refusals_as_errors(), self.create(words, sampling, stream=True) as chunks:
            choices = [choice for chunk in chunks for choice in chunk.choices]
        pieces = [choice.delta.content if self.is_chat else choice.text for choice in choices]
        return self._completion("".join(filter(None, pieces)), choices[-1])

    def prompt_logprobs(self, words):
        prompt = text.decode(self.model, words)
        with _refusals_as_errors():
            return self.driver.served_prompt_logprobs(self.server.url, self.server.name, prompt)

    def _messages(self, words):
        return [{"role": "user", "content": text.decode(self.model, words)}]

    def _completion(self, answer, choice):
        answer = answer or ""
        # A tiny model's first word has a space before it, which some servers drop.
        tokens = text.encode(self.model, " " + answer.lstrip(" ")) if answer.strip() else []
        return Completion(tokens, answer, choice.finish_reason, self._logprobs(choice.logprobs))

    def _logprobs(self, given):
        if not given:
            return None
        if self.is_chat:
            rows = [{one.token: one.logprob for one in [*it.top_logprobs, it]} for it in given.content or []]
        else:
            columns = zip(given.top_logprobs, given.tokens, given.token_logprobs, strict=True)
            rows = [likeliest | {token: logprob} for likeliest, token, logprob in columns]
        return [{text.token_id(self.model, token): value for token, value in row.items()} for row in rows]


@contextlib.contextmanager
def _refusals_as_errors():
    import openai

    try:
        yield
    except openai.APIStatusError as error:
        if error.status_code >= 500:
            raise
        raise EngineError(f"{error.status_code}: {error.response.text}") from error
