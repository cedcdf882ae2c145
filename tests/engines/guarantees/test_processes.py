"""An engine's ranks stay off the network, divide their host, and end with their server."""

import sys
from urllib.parse import urlsplit

import psutil
import pytest

from tests.engines.guarantees.machine import starts
from tests.engines.guarantees.machine.starts import GIB, as_users_start, beyond_loopback, pretending
from tests.engines.harness.checks import compare, situations
from tests.engines.harness.models import checkpoint
from tests.engines.harness.protocol import Options, Sampling, is_before
from tests.engines.harness.running.network import free_port
from tests.engines.harness.running.processes import TIMEOUT, Child, EngineError
from tests.engines.harness.text import random_prompt
from tests.support.processes import python

pytestmark = [pytest.mark.long, pytest.mark.on_host]

MEMORY = 4 * GIB
SECONDS_TO_END = 60
DATA_PARALLEL = ["--data-parallel-size", "2", "--api-server-count", "1"]
only_vllm = pytest.mark.engine("vllm")


def switched_off(target, patch):
    return {"DLPATCH_DISABLE": f"{target.engine}.{patch}"}


def ask_each_replica(server, replicas):
    for replica in range(replicas):
        server.client = server.client.with_options(default_headers={"X-data-parallel-rank": str(replica)})
        prompt = random_prompt(12, "ranks")
        (answer,) = server.endpoint("completions").complete(prompt, Sampling(4))
        compare.assert_greedy(server.model, prompt, answer, "float32")


@pytest.mark.parametrize(
    ("family", "ranks", "flags", "share"),
    [
        # The default cache is a quarter of the free memory, less a quarter of what the ranks have loaded.
        pytest.param("qwen2", 2, [], (0.18, 0.251), id="tensor"),
        pytest.param(
            "qwen2", 2, ["--gpu-memory-utilization", "0.4"], (0.38, 0.4), id="share", marks=only_vllm
        ),
        pytest.param("qwen2", 1, DATA_PARALLEL, (0.18, 0.251), id="replicas", marks=only_vllm),
        pytest.param(
            "qwen3_moe",
            1,
            DATA_PARALLEL,
            (0.18, 0.251),
            id="data",
            marks=[only_vllm, pytest.mark.skipif(is_before("vllm", "0.35"), reason="needs vLLM 0.35")],
        ),
    ],
)
def test_two_ranks_stay_on_loopback_divide_the_host_and_end_with_a_killed_server(
    target, family, ranks, flags, share
):
    # SGLang's ranks would meet on the server's address.
    flags = [*flags, *(["--host", starts.EVERY_INTERFACE] if target.engine == "sglang" else [])]
    sizes = {"max_length": 256, "chunk_tokens": 256, "max_batch": 4, "ranks": ranks}
    options = Options(
        checkpoint(family), "float32", server_arguments=flags, environment=pretending(MEMORY), **sizes
    )
    with as_users_start(target), target.serve(options) as server:
        ask_each_replica(server, 2 // ranks)
        assert len(server.observed.ranks()) == 2
        assert starts.listening(map(psutil.Process, server.observed.ranks()))
        assert {each.port for each in beyond_loopback(server.child.processes())} <= {
            urlsplit(server.url).port
        }
        assert starts.threads(server) == {starts.CORES // 2}
        assert share[0] < starts.cache_bytes(server) / MEMORY <= share[1]
        server.child.process.kill()
        assert server.child.survivors(SECONDS_TO_END) == []


def test_a_server_that_is_killed_while_it_starts_leaves_no_process(target):
    options = situations.small_options(target, "qwen2", "float32")
    command = target.command(*target.driver.server_command(options, free_port()))
    child = Child(command, target.environment(**target.driver.environment(options)))

    def has_workers():
        # multiprocessing's resource tracker is one of them.
        return len(child.survivors(0.2)) >= 3

    try:
        child.wait_for(has_workers, "it started its workers")
        child.process.kill()
        assert child.survivors(TIMEOUT) == []
    finally:
        child.close()


def test_a_script_runs_under_torchrun(target, monkeypatch):
    # Only with several ranks does lmdeploy make a group.
    options = situations.small_options(target, "qwen2", "float32", ranks=1 + (target.engine == "lmdeploy"))
    torchrun = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = target.command
    monkeypatch.setattr(target, "command", lambda _, *script: command(sys.executable, *torchrun, *script))
    with target.offline(options, way_in="run") as engine:
        situations.generate(engine, [random_prompt(12, "torchrun")], [4])


@pytest.mark.parametrize("name", ["model.gguf", "."], ids=["file", "folder"])
def test_a_gguf_checkpoint_is_refused_by_name(target, tmp_path, name):
    (tmp_path / "model.gguf").write_bytes(b"GGUF" + bytes(60))
    refusal = "dlpatch does not support the GGUF checkpoint"
    with pytest.raises(EngineError, match=refusal), target.offline(Options(str(tmp_path / name))):
        pass


@only_vllm
def test_vllm_hides_the_cause_without_refuse_gguf_model(target, tmp_path):
    (tmp_path / "model.gguf").write_bytes(b"GGUF" + bytes(60))
    options = Options(str(tmp_path / "model.gguf"), environment=switched_off(target, "refuse_gguf_model"))
    with pytest.raises(EngineError) as failure, target.offline(options):
        pass
    assert "dlpatch does not support" not in str(failure.value)


@pytest.mark.engine("vllm", "sglang")
def test_gloo_listens_on_the_machines_address_without_ranks_on_loopback(target):
    environment = switched_off(target, "ranks_on_loopback")
    options = situations.small_options(target, "qwen2", "float32", environment=environment)
    with as_users_start(target), target.offline(options) as engine:
        assert beyond_loopback(engine.child.processes())


@only_vllm
def test_vllms_engine_outlives_its_script_without_exit_with_parent(target):
    environment = switched_off(target, "exit_with_parent")
    with target.offline(
        situations.small_options(target, "qwen2", "float32", environment=environment)
    ) as engine:
        situations.generate(engine, [random_prompt(12, "orphan")], [1])
        (core,) = map(psutil.Process, engine.observed.ranks())
        engine.child.processes()
        engine.child.process.kill()
        assert core in engine.child.survivors(5)


@only_vllm
@pytest.mark.parametrize("without", ["engines_on_loopback", "store_on_loopback"])
def test_vllms_data_parallel_group_listens_widely_without(target, without):
    script = (
        "import dlpatch, psutil\n"
        "from vllm.config import ParallelConfig\n"
        f"from {starts.__name__} import beyond_loopback\n"
        f"config = ParallelConfig()\nconfig.data_parallel_master_port = {free_port()}\n"
        "group = config.stateless_init_dp_group()\n"
        "print('listeners:', len(beyond_loopback([psutil.Process()])))"
    )
    with as_users_start(target):
        variables = dict.fromkeys(["GLOO_SOCKET_IFNAME"]) | target.environment(
            **switched_off(target, without)
        )
        assert "listeners: 1" in python("-c", script, **variables).stdout
