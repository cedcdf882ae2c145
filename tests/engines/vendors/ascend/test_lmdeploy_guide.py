"""The commands of lmdeploy's own guide for Ascend, with tiny checkpoints in place of those that it names."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.engines.harness import text
from tests.engines.harness.checks import compare, reference, situations
from tests.engines.harness.models import architectures, custom_checkpoint
from tests.engines.harness.protocol import Options, Sampling
from tests.engines.harness.running.engines import Server
from tests.engines.harness.running.network import free_port
from tests.engines.harness.running.processes import Child
from tests.engines.lmdeploy_tests.publishers import checkpoints
from tests.engines.lmdeploy_tests.switching import each_without, switched_off

pytestmark = [pytest.mark.clients, pytest.mark.newest, pytest.mark.engine("lmdeploy")]
WORDS = text.random_prompt(12, "guide")
OFFLINE = """
import sys
from lmdeploy import GenerationConfig, PytorchEngineConfig, pipeline
from PIL import Image

config = PytorchEngineConfig(tp=1, device_type="ascend")
with pipeline(sys.argv[1], backend_config=config, trust_remote_code=True) as pipe:
    question = ("describe this image", Image.new("RGB", (64, 48), "orange"))
    print("tokens:", pipe(question, GenerationConfig(max_new_tokens=4)).generate_token_len)
"""


def run(target, *command, without=None, **options):
    environment = target.environment(HF_DATASETS_OFFLINE="1", **switched_off(without))
    command = target.command(*map(str, command))
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900, **options)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout


def test_a_pipeline_describes_an_image(target):
    assert "tokens: 4" in run(target, sys.executable, "-c", OFFLINE, checkpoints.internvl()[0])


def test_the_server(target):
    llama, port = checkpoints.llama(), free_port()
    command = ["lmdeploy", "serve", "api_server", "--backend", "pytorch", "--device", "ascend"]
    command += [checkpoints.internlm(2, llama), "--server-name", "127.0.0.1", "--server-port", str(port)]
    child = Child(target.command(*command, "--trust-remote-code"), target.environment())
    try:
        chat = Server(target.driver, Options(llama), child, None, port).endpoint("chat")
        compare.assert_greedy(llama, chat.prompt(WORDS), chat.complete(WORDS, Sampling(8))[0], "float16")
    finally:
        child.close()


def test_the_chat_command(target):
    llama = checkpoints.llama()
    question = text.decode(llama, WORDS).strip()
    command = [
        "lmdeploy",
        "chat",
        checkpoints.internlm(2, llama),
        "--backend",
        "pytorch",
        "--device",
        "ascend",
    ]
    # The tiny model never ends an answer by itself.
    output = run(
        target, *command, "--trust-remote-code", "--session-len", 64, input=f"{question}\n\nexit\n\n"
    )
    answer = output.split(">>> ")[1].split("\n")[0]
    assert len(text.encode(llama, answer)) > 8, output


def float_model():
    """The quantisers divide by the size of each column, and one of the suite's usual weights is zero."""
    config, weights = architectures.qwen2()
    for name in weights:
        if name.endswith("_proj.weight"):
            weights[name][:, 0] = weights[name][:, 1] / 16
    return custom_checkpoint("to quantise", config | {"torch_dtype": "bfloat16"}, weights)


def quantise(target, method, folder, without=None):
    """The calibration text is a local folder under the name of the data set that lmdeploy asks for."""
    data = folder / "wikitext"
    data.mkdir()
    lines = (text.decode(float_model(), text.random_prompt(100, str(line))) for line in range(20))
    (data / "train.jsonl").write_text("".join(json.dumps({"text": line}) + "\n" for line in lines))
    configs = [
        {"config_name": "wikitext-2-raw-v1", "data_files": [{"split": "train", "path": "train.jsonl"}]}
    ]
    (data / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    command = [
        "lmdeploy",
        "lite",
        method,
        float_model(),
        "--work-dir",
        folder / "out",
        "--device",
        "npu",
    ]
    run(target, *command, "--calib-samples", 4, "--calib-seqlen", 128, without=without, cwd=folder)
    return str(Path(folder, "out"))


@pytest.mark.parametrize(
    ("method", "op", "error"), [("auto_awq", "w4a16_linear", 1.0), ("smooth_quant", "w8a8_linear", 0.15)]
)
def test_a_model_is_quantised_on_the_device_and_then_served(target, tmp_path, method, op, error):
    import numpy as np

    with target.offline(Options(quantise(target, method, tmp_path), "float16", cache_tokens=2048)) as engine:
        ((_, answer),) = situations.answer(engine, [WORDS], [16], logprobs=3)
        assert op in engine.observed.ops()

    def mean_error(prompt):
        expected = reference.logprobs(float_model(), prompt, answer.tokens)
        return np.abs(compare.logprob_errors(expected, answer)).mean()

    assert mean_error(WORDS) < error < mean_error(text.random_prompt(12, "another"))


@each_without("quantise_on_device")
def test_without_its_patch_the_quantiser_asks_cuda(target, tmp_path, without):
    with pytest.raises(AssertionError, match="is_bf16_supported"):
        quantise(target, "smooth_quant", tmp_path, without)
