"""lm-evaluation-harness, and each engine's own serving benchmark, against SmolLM2."""

import json
import subprocess
import sys

import pytest

from tests.engines.harness.models import checkpoint
from tests.engines.harness.protocol import Options

pytestmark = [pytest.mark.clients, pytest.mark.newest, pytest.mark.on_host]
CAPITALS = {
    "France": "Paris",
    "Japan": "Tokyo",
    "Australia": "Canberra",
    "Nigeria": "Abuja",
    "Myanmar": "Naypyidaw",
    "Burundi": "Gitega",
    "Bolivia": "Sucre",
    "Palau": "Ngerulmud",
}
TASKS = {
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "{{capital}}",
        "generation_kwargs": {"until": [".", ",", "\n"], "max_gen_toks": 8, "do_sample": False},
        "filter_list": [
            {"name": "none", "filter": [{"function": "remove_whitespace"}, {"function": "take_first"}]}
        ],
        "metric_list": [{"metric": "exact_match"}],
    },
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": list(CAPITALS.values()),
        "doc_to_target": "index",
        "metric_list": [{"metric": "acc"}],
    },
}
LENGTHS = ["--num-prompts", "12", "--random-input-len", "32", "--random-output-len", "8"]


@pytest.fixture
def server(target):
    return target.shared(target.serve, Options(smollm2(), "float32", cache_tokens=4096, max_length=512))


def smollm2():
    return checkpoint("smollm2")


def run(command, environment, folder):
    done = subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]


def evaluate(target, folder, tasks, backend, arguments):
    """Returns the scores of the tasks, and the model's response to each of their requests."""
    command = [sys.executable, "-m", "lm_eval", "--model", backend, "--model_args", arguments]
    command += ["--tasks", ",".join(tasks), "--include_path", ".", "--device", "cpu", "--batch_size", "4"]
    environment = target.environment(HF_DATASETS_CACHE=str(folder / "cache"), HF_DATASETS_OFFLINE="1")
    run([*command, "--log_samples", "--output_path", backend], environment, folder)
    (results,) = (folder / backend).rglob("results_*.json")
    responses = {}
    for task in tasks:
        (samples,) = results.parent.glob(f"samples_{task}_*")
        responses[task] = [json.loads(line)["filtered_resps"] for line in samples.read_text().splitlines()]
    return json.loads(results.read_text())["results"], responses


def test_the_evaluation_harness_scores_as_with_transformers(target, server, tmp_path):
    rows = [
        {"country": country, "capital": capital, "index": index}
        for index, (country, capital) in enumerate(CAPITALS.items())
    ]
    (tmp_path / "capitals.json").write_text(json.dumps(rows))
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "capitals.json"}}}
    for name, task in TASKS.items():
        common = {"task": name, "test_split": "test", "doc_to_text": "The capital of {{country}} is"}
        (tmp_path / f"{name}.yaml").write_text(json.dumps(common | data | task))
    # To choose, the harness needs the logprobs of a prompt.
    tasks = ["write"] if target.driver.gap("prompt_logprobs", "completions") else list(TASKS)
    served = f"model={server.name},tokenizer={smollm2()},base_url={server.url}/v1/completions,max_length=512"
    served += ",tokenized_requests=False" * (tasks == ["write"])
    scores, responses = evaluate(target, tmp_path, tasks, "local-completions", served)
    own_scores, own = evaluate(target, tmp_path, tasks, "hf", f"pretrained={smollm2()},dtype=float32")
    assert scores == own_scores and 0 < scores["write"]["exact_match,none"] < 1
    assert responses["write"] == own["write"]
    for given, expected in zip(responses.get("choose", ()), own.get("choose", ()), strict=True):
        assert [float(x) for x, _ in given] == pytest.approx([float(x) for x, _ in expected], abs=5e-3)


# lmdeploy's packages do not hold its benchmark.
@pytest.mark.engine("vllm", "sglang")
def test_the_engines_own_benchmark_completes_every_request(target, server, tmp_path):
    command = {
        "vllm": [
            "vllm",
            "bench",
            "serve",
            "--dataset-name",
            "random",
            "--ignore-eos",
            "--save-result",
            "--result-filename",
        ],
        "sglang": [
            sys.executable,
            "-m",
            "sglang.benchmark.serving",
            "--dataset-name",
            "random-ids",
            "--random-range-ratio",
            "1",
            "--output-file",
        ],
    }[target.engine]
    command += ["result.json", "--base-url", server.url, "--model", smollm2(), *LENGTHS]
    run(target.command(*command), target.environment(), tmp_path)
    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["completed"], result["total_output_tokens"]) == (12, 12 * 8)
