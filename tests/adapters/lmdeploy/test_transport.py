"""The TCP transport of disaggregation, between two caches in one process."""

import os
import time
from dataclasses import replace

import pytest
import torch

from dlpatch.engines.lmdeploy.disaggregation.transport import Blocks, CacheServer, pull

SESSION, DIGEST = 7, bytes(range(32))


class Holder:
    def __init__(self):
        self.answers, self.released = [True, True], []

    def holds(self, session, digest, blocks):
        return (session, digest) == (SESSION, DIGEST) and self.answers.pop(0)

    def release(self, session):
        self.released.append(session)


def cache(fill):
    """More regions than one system call takes, and of two shapes."""
    return Blocks(fill(12, 16, 2, 64 if n % 2 else 8).bfloat16() for n in range(70))


@pytest.fixture
def source():
    return cache(torch.randn)


@pytest.fixture
def holder():
    return Holder()


@pytest.fixture
def server(source, holder):
    server = CacheServer("127.0.0.1", 0, source, holder)
    yield server
    server.close()


def assert_refused(peer, blocks=(1,), digest=DIGEST):
    target = cache(torch.zeros)
    with pytest.raises(OSError):
        pull(peer, SESSION, digest, blocks, target.in_place([0]))
    assert not any(region.any() for region in target.regions)


@pytest.mark.parametrize("staged", [False, True])
def test_blocks_arrive_where_they_are_asked_for_and_are_released(server, source, holder, staged):
    theirs, ours, target = [3, 4, 5, 11, 0], [9, 1, 2, 7, 8], cache(torch.zeros)
    source.on_host = not staged
    pull(server.invite("decode"), SESSION, DIGEST, theirs, target.in_place(ours))
    for sent, arrived in zip(source.regions, target.regions, strict=True):
        assert torch.equal(arrived, torch.zeros_like(sent).index_copy(0, torch.tensor(ours), sent[theirs]))
    while not holder.released:
        time.sleep(0.01)
    assert holder.released == [SESSION]


def test_only_a_peer_with_its_present_secret_is_served(server, holder):
    earlier, present = server.invite("decode"), server.invite("decode")
    assert_refused(replace(present, secret=os.urandom(32).hex()))
    assert_refused(earlier)
    server.forget("decode")
    assert_refused(present)
    assert holder.released == []


@pytest.mark.parametrize("blocks", [[12], [-1], [2**62], [0] * 13], ids=str)
def test_nothing_outside_the_cache_is_served(server, blocks):
    assert_refused(server.invite("decode"), blocks)


def test_the_blocks_of_another_prompt_are_not_served(server):
    assert_refused(server.invite("decode"), digest=bytes(32))


def test_blocks_that_were_freed_on_the_way_are_an_error(server, holder):
    holder.answers = [True, False]
    with pytest.raises(OSError, match="freed the blocks"):
        pull(server.invite("decode"), SESSION, DIGEST, [1], cache(torch.zeros).in_place([0]))


def test_it_listens_only_where_it_is_told(server):
    assert server.socket.getsockname()[0] == "127.0.0.1"
