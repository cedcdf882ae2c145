"""What the suite needs from an engine: `tests/engines/ENGINE_tests/driver.py` has `driver = ...`, a Driver.

That module imports neither its engine nor dlpatch at its top.
"""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from importlib.metadata import PackageNotFoundError, version
from types import MappingProxyType

from packaging.version import Version

ENGINES = ("lmdeploy", "vllm", "sglang")


def is_before(engine: str, release: str) -> bool:
    """Says whether the installed engine is older than the release. It is False if none is installed."""
    try:
        return Version(version(engine)) < Version(release)
    except PackageNotFoundError:
        return False


@dataclass(frozen=True)
class Options:
    """The options of one start. None leaves the engine's default: do not pass the option at all."""

    model: str
    dtype: str | None = None  # float32, bfloat16 or float16
    eager: bool = False
    prefix_caching: bool | None = None
    chunk_tokens: int | None = None  # the most prompt tokens in one step
    cache_tokens: int | None = None  # a multiple of 128, not counting blocks that the engine reserves
    max_length: int | None = None  # prompt and answer of one sequence
    max_batch: int | None = None  # sequences in one step
    ranks: int = 1  # tensor parallel
    expert_parallel: bool = False  # the ranks share out whole experts
    start_method: str | None = None  # fork or spawn, for the engine's worker processes
    quantization: str | None = None  # the checkpoint's format, for an engine that must be told
    engine_arguments: dict = field(default_factory=dict)  # as they are, for the offline API
    server_arguments: Sequence[str] = ()  # as they are, for the command line
    environment: dict = field(default_factory=dict)  # the suite applies it


@dataclass(frozen=True)
class Sampling:
    """The sampling options of a request. None switches an option off, whatever the engine's default is."""

    max_tokens: int = 8
    temperature: float = 0.0  # 0 is greedy
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    n: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    bad_words: list[str] | None = None
    stop: list[str] | None = None
    stop_token_ids: list[int] | None = None
    min_tokens: int | None = None
    logprobs: int | None = None  # this many of the likeliest tokens, at least 1
    prompt_logprobs: int | None = None
    json_schema: dict | None = None
    regex: str | None = None

    def given(self):
        """Returns the options that are set, by name."""
        return {name: value for name, value in asdict(self).items() if value is not None}


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    sampling: Sampling = Sampling()


@dataclass(frozen=True)
class Completion:
    """One answer. It holds only plain values, because it is unpickled where the engine is not imported."""

    tokens: list[int]
    text: str
    finish_reason: str  # "length" or "stop"
    logprobs: list[dict[int, float]] | None = None  # for each of `tokens`: itself and the likeliest
    prompt_logprobs: list[float] | None = None  # of each prompt token but the first


class Driver(ABC):
    engine: str
    # What an older release lacks beyond the engine's support table: by the table's key, the reason.
    absent_in_this_release: Mapping[str, str] = MappingProxyType({})
    # Fields of a request body that differ from the names in Sampling.
    server_spelling: Mapping[str, str] = MappingProxyType({})
    least_cache_blocks = 1  # the engine does not start with fewer
    # Engines disagree on whether the repetition penalty counts the tokens of the prompt.
    repetition_counts_prompt = True
    # Whether `cache_in_use` counts the prefixes that are kept for later requests.
    cache_in_use_counts_prefixes = False
    # Whether it counts a reserved block too, from its first update on.
    cache_in_use_counts_a_reserve = False
    # Whether the server tells of a prompt that is too long by a finish reason, and not by its status.
    too_long_is_a_finish_reason = False
    # By family, a dtype in which the engine does not run it.
    refused_dtypes: Mapping[str, str] = MappingProxyType({})
    # Whether the engine can be imported before dlpatch beside a torchvision that does not fit torch.
    imports_unpatched = True
    # The families whose model chooses its experts in plain torch.
    routed_by_the_model: Sequence[str] = ()

    # These three run in a child process that has asked for dlpatch already.

    @abstractmethod
    def start(self, options: Options):
        """Import the engine, start its offline API with logprobs allowed, and return it."""

    @abstractmethod
    def generate(self, engine, requests: list[Request]) -> list[list[Completion]]:
        """Submit all requests at once; return the `n` completions of each. Raise if one is refused."""

    @abstractmethod
    def stop(self, engine) -> None:
        """Shut the engine down as its users would."""

    # The rest run in the test process, and do not import the engine.

    @abstractmethod
    def server_command(self, options: Options, port: int) -> list[str]:
        """Returns the command that serves on 127.0.0.1, with logprobs and `cache_in_use` allowed."""

    @abstractmethod
    def cache_in_use(self, url: str) -> float:
        """Returns how much cache the requests of the server at `http://host:port` hold, in any unit."""

    def environment(self, options: Options) -> dict[str, str]:
        """Returns variables for the options that the engine takes in no other way."""
        return {}

    def request_body(self, sampling: Sampling, chat: bool) -> dict:
        """Returns the sampling fields for /v1/chat/completions or /v1/completions."""
        body = sampling.given()
        if chat and "logprobs" in body:
            body.update(logprobs=True, top_logprobs=sampling.logprobs)
        if schema := body.pop("json_schema", None):
            body["response_format"] = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
        return {self.server_spelling.get(name, name): value for name, value in body.items()}

    def served_prompt_logprobs(self, url: str, model: str, prompt: str) -> list[float]:
        """Returns the server's logprob of each prompt token but the first."""
        import openai

        with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
            answer = client.completions.create(
                model=model, prompt=prompt, max_tokens=1, echo=True, logprobs=1
            )
        return answer.choices[0].logprobs.token_logprobs[1 : answer.usage.prompt_tokens]

    @cached_property
    def support(self):
        """The engine's support table. It is loaded late, because a child chooses when to import dlpatch."""
        from dlpatch.engines.shared.support import Absent, Support

        table = importlib.import_module(f"dlpatch.engines.{self.engine}.support").SUPPORT
        absent = {
            key: Absent(why, title=table.title(key.rpartition(":")[2]))
            for key, why in self.absent_in_this_release.items()
        }
        return Support(table.engine, table.rows | absent)

    def gap(self, feature: str, scope: str = ""):
        """Returns the row that says why the feature does not work in an interface or a family, or None."""
        from dlpatch.engines.shared.support import Works

        # The suite has checkpoints that are no family of their own.
        row = self.support.row(feature, scope) if feature in self.support.rows else None
        return None if isinstance(row, Works) else row

    def is_absent(self, feature: str, scope: str = "") -> bool:
        from dlpatch.engines.shared.support import Absent

        return isinstance(self.gap(feature, scope), Absent)


def load_driver(engine: str) -> Driver:
    return importlib.import_module(f"tests.engines.{engine}_tests.driver").driver
