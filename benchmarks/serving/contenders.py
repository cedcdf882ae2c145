"""The engines that the benchmark compares, their settings, and how each is measured."""

import contextlib
import os
import random
import re
from collections.abc import Iterator
from ctypes.util import find_library
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from tests.engines.harness.running.network import STAY_LOCAL
from tests.engines.harness.running.processes import Remote, python_path

OURS, VLLM_CPU, LLAMA_CPP = "vLLM on dlpatch", "vLLM's CPU backend", "llama.cpp"
PEERS = (VLLM_CPU, LLAMA_CPP)
LEAN, NGRAMS = "vLLM 0.33 on the frozen runner", f"{OURS}, n-gram drafts"
PREFILL_TOKENS, DECODE_PROMPT = 512, 16
WORKLOADS = ("prefill", "decode 1", "decode 16")
# Both vLLMs get the same cache, so that their memory can be compared. It changes no speed.
CACHE_BYTES = 512 << 20
_NGRAM_DRAFTS = {
    "method": "ngram",
    "num_speculative_tokens": 4,
    "prompt_lookup_min": 2,
    "prompt_lookup_max": 4,
}
_DISTRIBUTIONS = {"llama.cpp": "llama-cpp-python", "vllm-lean": "vllm"}
_TOKENS = range(1000, 40000)
# The CPU backend compiles for many minutes on two cores.
_TIMEOUT = 3600


@dataclass(frozen=True)
class Contender:
    name: str
    environment: str
    setting: str = ""
    format: str = "hf"
    options: dict = field(default_factory=dict)
    variables: dict = field(default_factory=dict)

    @property
    def label(self) -> str:
        return f"{self.name} ({self.setting})" if self.setting else self.name


def _vllm_cpu(dtype: str, compiled: bool, threads: int) -> Contender:
    # Left alone, it keeps a core free for its scheduler's process. In one process it computes on all.
    variables = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    variables["OMP_NUM_THREADS"] = str(threads)
    options = {"dtype": dtype, "enforce_eager": not compiled, "kv_cache_memory_bytes": CACHE_BYTES}
    options |= {"max_model_len": 2048, "gpu_memory_utilization": 0.1}
    setting = f"{dtype}, {'compiled' if compiled else 'eager'}"
    return Contender(VLLM_CPU, "vllm-cpu", setting, "hf", options, variables)


def everyone(threads: int) -> list[Contender]:
    cache = {"kv_cache_memory_bytes": CACHE_BYTES}
    return [
        Contender(OURS, "vllm", options=cache),
        Contender(LEAN, "vllm-lean", options=cache),
        Contender(NGRAMS, "vllm", options=cache | {"speculative_config": _NGRAM_DRAFTS}),
        Contender("lmdeploy on dlpatch", "lmdeploy"),
        Contender("SGLang on dlpatch", "sglang"),
        *(Contender(f"{OURS}, {kind.upper()}", "vllm", "", kind, cache) for kind in ("w8a8", "w4a16")),
        *(
            _vllm_cpu(dtype, compiled, threads)
            for dtype in ("bfloat16", "float32")
            for compiled in (False, True)
        ),
        *(
            Contender(
                LLAMA_CPP,
                "llama.cpp",
                f"{dtype}{', flash attention' if flash else ''}",
                f"{dtype}.gguf",
                {"threads": threads, "flash_attention": flash},
            )
            for dtype in ("bf16", "f16")
            for flash in (True, False)
        ),
    ]


def _random_prompts(count: int, length: int) -> list[list[int]]:
    """Returns new prompts each time, so that no prefix cache helps."""
    return [random.choices(_TOKENS, k=length) for _ in range(count)]


class Running:
    """A contender's processes. They are suspended between turns, because idle engines spin."""

    def __init__(self, contender: Contender, python: Path, model: Path) -> None:
        self.contender = contender
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("OMP_")}
        variables = inherited | STAY_LOCAL | contender.variables | {"PYTHONPATH": python_path()}
        variables["PATH"] = f"{python.parent}{os.pathsep}{variables['PATH']}"
        command = [str(python), "-m", "benchmarks.serving.worker"]
        if contender.name not in PEERS:
            command = [str(python), "-m", "dlpatch", "run", "--vendor", "cpu", "--", *command]
        elif (intel_openmp := python.parents[1] / "lib/libiomp5.so").exists():
            # As vLLM's guide to its CPU backend asks.
            variables["LD_PRELOAD"] = f"{find_library('tcmalloc_minimal') or ''} {intel_openmp}".strip()
        self._remote = Remote(command, variables)
        distribution = _DISTRIBUTIONS.get(contender.environment, contender.environment)
        try:
            found = self._remote.call("start", distribution, str(model), contender.options, timeout=_TIMEOUT)
            self.version = f"{distribution} {found}"
            for batch in (1, 16):
                self._seconds(_random_prompts(batch, DECODE_PROMPT), 4)
        except BaseException:
            self.close()
            raise
        self._each_process("suspend")

    def close(self) -> None:
        self._remote.close()

    def _each_process(self, action: str) -> None:
        for process in self._remote.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                getattr(process, action)()

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        self._each_process("resume")
        self._seconds(_random_prompts(1, DECODE_PROMPT), 2)
        yield
        self._each_process("suspend")

    def _seconds(self, prompts: list[list[int]], count: int) -> float:
        return self._remote.call("generate", prompts, count, timeout=_TIMEOUT)[0]

    def rates(self, steps: int) -> dict[str, float]:
        """Returns tokens a second by workload. Decode is what `steps` more tokens add to a request's time."""
        with self._turn():
            rates = {
                "prefill": PREFILL_TOKENS
                / min(self._seconds(_random_prompts(1, PREFILL_TOKENS), 1) for _ in "ab")
            }
            for batch in (1, 16):
                short, long = (
                    self._seconds(_random_prompts(batch, DECODE_PROMPT), n) for n in (1, 1 + steps)
                )
                rates[f"decode {batch}"] = batch * steps / (long - short)
        return rates

    def repeating_rate(self, steps: int) -> float:
        """Returns tokens a second for one request whose prompt, and so its answer, repeats a passage."""
        with self._turn():
            prompts = [list(range(1000, 1024)) * 4]
            # The first request fills the prefix cache for the other two.
            _, short, long = (self._seconds(prompts, count) for count in (1, 1, 1 + steps))
        return steps / (long - short)

    def answer(self, prompt: list[int], count: int) -> list[int]:
        with self._turn():
            return self._remote.call("generate", [prompt], count)[1][0]

    def resident_bytes(self) -> int:
        """Returns the memory of all its processes, with shared pages counted once."""
        return sum(process.memory_full_info().pss for process in self._remote.processes())

    def at_context(self, length: int, steps: int) -> dict[str, float]:
        """Returns the seconds for a decoded token, and how far the prefill raised any process's memory."""
        prompts, processes = _random_prompts(1, length - steps - 1), self._remote.processes()
        with self._turn():
            for process in processes:
                Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # resets the peak
            before = [_peak_bytes(process) for process in processes]
            self._seconds(prompts, 1)
            growth = max(
                _peak_bytes(process) - start for process, start in zip(processes, before, strict=True)
            )
            # The prefix cache now holds the prompt.
            short, long = (min(self._seconds(prompts, count) for _ in "abc") for count in (1, 1 + steps))
        return {"context": length, "seconds": (long - short) / steps, "growth": growth}


def _peak_bytes(process: psutil.Process) -> int:
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1])
