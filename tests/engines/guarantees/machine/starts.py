"""Starts on a pretended host, without the suite's own precautions, and what their processes then hold."""

import contextlib
import ctypes
import fcntl
import ipaddress
import socket
import struct

import psutil

GIB = 1 << 30
CORES = 4
EVERY_INTERFACE = "0.0.0.0"
# It is reserved for documentation.
_OWN_ADDRESS = "192.0.2.1"
_CLONE_NEWUTS, _SIOCSIFADDR, _SIOCSIFFLAGS = 0x04000000, 0x8916, 0x8914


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

    The network has only the loopback interface, so that gets a second address, as the machine's own. Whatever
    listens on it then shows as listening beyond loopback.
    """
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "This test needs a network namespace."
    assert ctypes.CDLL(None).unshare(_CLONE_NEWUTS) == 0, "This test needs a host name of its own."
    name, careful = socket.gethostname(), target.environment

    def environment(**more):
        variables = careful(**more) | {"VLLM_HOST_IP": _OWN_ADDRESS, "SGLANG_HOST_IP": _OWN_ADDRESS}
        return {key: value for key, value in variables.items() if key not in _PRECAUTIONS}

    _configure_alias(_SIOCSIFADDR, struct.pack("H2x4s", socket.AF_INET, socket.inet_aton(_OWN_ADDRESS)))
    socket.sethostname(_OWN_ADDRESS)
    target.environment = environment
    try:
        yield
    finally:
        del target.environment
        socket.sethostname(name)
        _configure_alias(_SIOCSIFFLAGS, b"")  # An alias that is down is removed.


def _configure_alias(request, value):
    with socket.socket() as handle:
        fcntl.ioctl(handle, request, struct.pack("16s24s", b"lo:1", value))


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
