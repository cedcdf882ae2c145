"""What all adapters do as an engine starts: loopback, watching the parent, and refusing GGUF."""

import os
import re

import pytest

from dlpatch.engines.shared.gguf import refuse_gguf
from dlpatch.engines.shared.resources import loopback
from dlpatch.engines.vllm.support import SUPPORT
from dlpatch.errors import UnsupportedError
from tests.support.project import Project


@pytest.mark.parametrize(
    ("given", "used"),
    [
        ("tcp://0.0.0.0:29500", "tcp://127.0.0.1:29500"),
        ("tcp://[::]:29500?use_libuv=0", "tcp://127.0.0.1:29500?use_libuv=0"),
        ("tcp://node-7:1234", "tcp://127.0.0.1:1234"),
        ("tcp://[::1]:1234", "tcp://[::1]:1234"),
        ("file:///tmp/store", "file:///tmp/store"),
        ("env://", "env://"),
    ],
)
def test_a_rendezvous_moves_to_loopback(given, used):
    assert loopback.rendezvous(given) == used


@pytest.mark.parametrize(("chosen", "interface"), [("", "lo"), ("ib0", "ib0")])
def test_the_variables_for_one_host_keep_the_users_interface_and_end_with_the_block(
    monkeypatch, chosen, interface
):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", chosen)
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")
    before = dict(os.environ)
    with loopback.one_host(MASTER_PORT="1"):
        assert (os.environ["GLOO_SOCKET_IFNAME"], os.environ["MASTER_PORT"]) == (interface, "1")
        assert "TORCHELASTIC_USE_AGENT_STORE" not in os.environ
    with loopback.one_host(launcher_has_store=True):
        assert "TORCHELASTIC_USE_AGENT_STORE" in os.environ
    assert os.environ == before


@pytest.mark.parametrize("use_libuv", [True, False])
def test_a_store_on_loopback_serves_and_shares_its_port(use_libuv):
    from torch.distributed import TCPStore

    def store(*args, **kwargs):
        made = TCPStore.__new__(TCPStore)
        loopback.store_on_loopback(TCPStore.__init__, made, *args, use_libuv=use_libuv, **kwargs)
        return made

    server = store("127.0.0.1", 0, None, True, multi_tenant=True)
    with open("/proc/net/tcp") as table:
        assert f"0100007F:{server.port:04X} 00000000:0000 0A" in table.read()
    tenant = store(host_name="127.0.0.1", port=server.port, is_master=True, multi_tenant=True)
    tenant.set("key", "value")
    assert store("localhost", server.port).get("key") == b"value"


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_only_the_engines_processes_end_with_a_killed_parent(tmp_path, method):
    """The user's process is forked later, so it keeps the engine's end of the sentinel open."""
    project = Project(tmp_path)
    project.write({"toy/worker.py": "def serve(link):\n    link.send(0)\n    link.poll(60)\n"})
    project.pack(
        "from dlpatch.engines.shared.resources.orphans import declare_exit_with_parent",
        "declare_exit_with_parent(pack)",
    )
    project.python(
        """
        import acme, multiprocessing, os, signal, sys, toy.worker

        def users(link):
            link.send(link.recv())

        if __name__ == "__main__":
            (engine, to_engine), (user, to_user) = multiprocessing.Pipe(), multiprocessing.Pipe()
            if not os.fork():
                context = multiprocessing.get_context(sys.argv[1])
                context.Process(target=toy.worker.serve, args=[to_engine]).start()
                to_engine.close()
                multiprocessing.get_context("fork").Process(target=users, args=[to_user]).start()
                engine.recv()
                os.kill(os.getpid(), signal.SIGKILL)
            to_engine.close()
            to_user.close()
            os.wait()
            has_ended = engine.poll(30)
            user.send("alive")
            assert user.recv() == "alive" and has_ended
        """,
        method,
    )


@pytest.mark.parametrize(
    ("model", "is_gguf"),
    [
        ("weights", True),
        ("only", True),
        ("both", False),
        ("owner/model-GGUF/model-Q4_0.gguf", True),
        ("owner/model-GGUF:Q4_K_M", True),
        ("owner/model-GGUF:UD-IQ2_XXS", True),
        ("owner/model", False),
        ("s3://bucket/model", False),
    ],
)
def test_gguf_is_known_by_its_content_or_its_name_on_a_hub(tmp_path, monkeypatch, model, is_gguf):
    monkeypatch.chdir(tmp_path)
    for name in ("weights", "only/model.gguf", "both/model.gguf", "both/model.safetensors"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(b"GGUF")
    if is_gguf:
        with pytest.raises(UnsupportedError, match=f"GGUF checkpoint {re.escape(model)} in vLLM"):
            refuse_gguf(SUPPORT, model)
    else:
        refuse_gguf(SUPPORT, model)
