"""Starts on a pretended host, without the suite's own precautions, and what their processes then hold."""

import contextlib
import ctypes
import ipaddress
import socket

import psutil

GIB = 1 << 30
CORES = 4
EVERY_INTERFACE = "0.0.0.0"
_CLONE_NEWUTS = 0x04000000


def pretending(memory):
    """Returns the variables that give an engine a host with so many bytes, all free, and `CORES` cores."""
    # There are more threads than real cores, so they must not spin.
    return {
        "DLPATCH_PACKS": f"{__package__}.pretence",
        "SUITE_MEMORY": str(int(memory)),
        "OMP_WAIT_POLICY": "PASSIVE",
    }


def cache_bytes(engine):
    """Returns the size of the caches of all layers and ranks that have run a step."""
    return sum(layer["bytes"] for layer in engine.observed.read("layers"))


def threads(engine):
    return {layer["threads"] for layer in engine.observed.read("layers")}


@contextlib.contextmanager
def as_users_start(target):
    """Takes away the variables by which the suite keeps engines on loopback and on one thread.

    The network has only loopback, so the machine's own address is made 0.0.0.0. Whatever listens on that
    address then shows as listening beyond loopback.
    """
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "This test needs a network namespace."
    assert ctypes.CDLL(None).unshare(_CLONE_NEWUTS) == 0, "This test needs a host name of its own."
    name, careful = socket.gethostname(), target.environment

    def environment(**more):
        variables = careful(**more) | {"VLLM_HOST_IP": EVERY_INTERFACE, "SGLANG_HOST_IP": EVERY_INTERFACE}
        return {key: value for key, value in variables.items() if key not in _PRECAUTIONS}

    socket.sethostname(EVERY_INTERFACE)
    target.environment = environment
    try:
        yield
    finally:
        del target.environment
        socket.sethostname(name)


_PRECAUTIONS = ("GLOO_SOCKET_IFNAME", "OMP_NUM_THREADS")


def listening(processes):
    """Returns the TCP addresses that these processes listen on."""
    addresses = set()
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            sockets = process.net_connections("tcp")
            addresses |= {each.laddr for each in sockets if each.status == psutil.CONN_LISTEN}
    return addresses


def beyond_loopback(processes):
    return {each for each in listening(processes) if not ipaddress.ip_address(each.ip).is_loopback}
