"""Moving blocks between the ranks of two nodes, which here are all in one process."""

import socket
import threading
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace

import pytest
import torch

from dlpatch.engines.shared.transfer import link
from dlpatch.engines.shared.transfer.blocks import Blocks, Region, Span, paged_region
from dlpatch.engines.shared.transfer.client import fetch, release
from dlpatch.engines.shared.transfer.link import Link, Tcp, TransferError
from dlpatch.engines.shared.transfer.messages import Address, Answer, Call, Node, Ticket
from dlpatch.engines.shared.transfer.server import CacheServer
from dlpatch.engines.shared.transfer.shares import Rank
from dlpatch.engines.shared.transfer.shelf import Shelf
from dlpatch.errors import ConfigurationError
from dlpatch.kernels import state

TICKET, HOST = Ticket(0, "secret", "prompt"), "127.0.0.1"
BLOCK, THEIRS, OURS = 16, [3, 4, 5, 11, 1], [9, 1, 2, 7, 8]
ONLY = Rank(0, 1)


def share(values, axis, units, rank):
    """Splits an axis as engines do: ranks repeat a unit if there are too few."""
    parts = min(units, rank.of)
    return values.chunk(parts, axis)[rank.number * parts // rank.of]


class Model:
    """The true values of a prompt: keys, a latent, and the states of a layer with one group of b and c."""

    def __init__(self, heads=4, layout="token_major"):
        self.heads, self.layout = heads, layout
        self.keys, self.latent = (torch.randn(len(THEIRS) * BLOCK, *row) for row in ((heads, 32), (1, 48)))
        self.conv, self.state = [torch.randn(3, width) for width in (64, 8, 8)], torch.randn(8, 4, 4)

    def blocks(self, rank, ids, slot):
        slots = (torch.tensor(ids)[:, None] * BLOCK + torch.arange(BLOCK)).flatten()
        regions = {}
        for name, values in (("keys", share(self.keys, 1, self.heads, rank)), ("latent", self.latent)):
            cache = torch.zeros(12, BLOCK, *values.shape[1:], dtype=torch.bfloat16)
            state.write(cache, values.bfloat16(), slots, self.layout)
            regions[name] = paged_region(cache, self.layout)
        parts = [share(part, 1, units, rank) for part, units in zip(self.conv, (8, 1, 1), strict=True)]
        for name, values, *split in (
            ("conv", torch.cat(parts, 1), 2, tuple(part.shape[1] for part in parts)),
            ("state", share(self.state, 0, 8, rank)),
        ):
            regions[name] = Region(torch.zeros(6, *values.shape), 1, *split)
            regions[name].tensor[slot] = values
        return Blocks(regions, [Span(0, ids), Span(0, [slot])])

    def wanted(self, rank=ONLY):
        return self.blocks(rank, OURS, 4)


def blank(blocks):
    zeroed = {name: replace(it, tensor=torch.zeros_like(it.tensor)) for name, it in blocks.regions.items()}
    return replace(blocks, regions=zeroed)


def node_of(blocks, rank=ONLY, weights="a"):
    return Node({"weights": weights}, rank, {name: region.form for name, region in blocks.regions.items()})


def equal(ours, theirs):
    return all(torch.equal(it.tensor, theirs.regions[name].tensor) for name, it in ours.regions.items())


@contextmanager
def prefill_node(model, ranks=1, transport=None, seconds=60):
    """Yields the addresses of its one stage, and the shelf of its last rank."""
    with ExitStack() as stack:
        addresses = []
        for rank in (Rank(number, ranks) for number in range(ranks)):
            blocks, shelf = model.blocks(rank, THEIRS, 2), Shelf(seconds)
            shelf.hold("request", TICKET, blocks)
            server = CacheServer(Address(HOST, 0), node_of(blocks, rank), shelf, transport or Tcp())
            addresses.append(stack.enter_context(closing(server)).address)
        yield [addresses], shelf


def assert_refused(stages, into, pattern, ticket=TICKET, **node):
    empty = blank(into)
    with pytest.raises(TransferError, match=pattern):
        fetch(empty, node_of(into, **node), stages, ticket, Tcp())
    assert equal(empty, blank(into))


@pytest.mark.parametrize("layout", ["token_major", "head_major", "nz"])
@pytest.mark.parametrize(("heads", "their_ranks"), [(4, 1), (4, 2), (2, 4), (8, 4), (1, 2)])
def test_each_rank_gets_its_share_and_nothing_else_changes(layout, heads, their_ranks):
    model = Model(heads, layout)
    with prefill_node(model, their_ranks) as (stages, _):
        for rank in (Rank(number, of) for of in (1, 2, 4, 8) for number in range(of)):
            into = blank(model.wanted(rank))
            fetch(into, node_of(into, rank), stages, TICKET, Tcp())
            assert equal(into, model.wanted(rank)), rank


def test_blocks_pass_through_the_host_as_they_do_for_a_device():
    model = Model()
    into, held, shelf = blank(model.wanted()), model.blocks(ONLY, THEIRS, 2), Shelf()
    shelf.hold("request", TICKET, held.host_copy())
    with closing(CacheServer(Address(HOST, 0), node_of(held), shelf, Tcp())) as server:
        fetch(room := into.host_room(), node_of(into), [[server.address]], TICKET, Tcp())
    assert sum(into.fill_from(room)) == sum(region.tensor.nbytes for region in room.regions.values())
    assert equal(into, model.wanted())


def test_a_real_models_cache_takes_more_buffers_than_one_system_call():
    held = Blocks({"keys": Region(torch.randn(4096, 16, 8, 128).bfloat16())}, [Span(0, range(0, 4096, 2))])
    into, shelf = blank(held), Shelf()
    shelf.hold("request", TICKET, held)
    with closing(CacheServer(Address(HOST, 0), node_of(held), shelf, Tcp())) as server:
        fetch(into, node_of(into), [[server.address]], TICKET, Tcp())
    held.regions["keys"].tensor[1::2] = 0
    assert equal(into, held)


def test_only_the_holder_of_the_ticket_is_served_and_only_its_prompt():
    model = Model()
    with prefill_node(model) as (stages, shelf):
        assert_refused(stages, model.wanted(), "does not hold this", replace(TICKET, secret="guessed"))
        assert_refused(stages, model.wanted(), "another prompt", replace(TICKET, prompt="other"))
        for first in (-1, 1):
            shifted = replace(model.wanted(), spans=[Span(first, OURS), Span(0, [4])])
            assert_refused(stages, shifted, "does not hold all blocks")
        release(stages, replace(TICKET, secret="guessed"))
        assert shelf.take_ended() == set()
        release(stages, TICKET)
        assert (shelf.take_ended(), shelf.take_ended()) == ({"request"}, set())
        assert_refused(stages, model.wanted(), "does not hold this")


def test_nodes_that_differ_refuse_each_other():
    model = Model()
    with prefill_node(model) as (stages, _):
        assert_refused(stages, model.wanted(), "differ in their weights: a there, and b here", weights="b")
        assert_refused(stages, Model(heads=2).wanted(), "keys has blocks of")
        assert_refused(stages, Model(layout="head_major").wanted(), "keys has blocks of")
        more = replace(model.wanted(), regions={"drafter": model.wanted().regions["keys"]})
        assert_refused(stages, more, "nothing there stands for drafter")


def test_blocks_are_freed_after_their_time_but_never_under_a_reader(monkeypatch):
    shelf, clock = Shelf(seconds=5), [0]
    monkeypatch.setattr("time.monotonic", lambda: clock[0])
    shelf.hold("request", TICKET, Model().wanted())
    with shelf.lend(TICKET):
        clock[0] = 6
        assert shelf.take_ended() == set()
    assert shelf.take_ended() == {"request"}


def test_a_reader_may_come_before_the_step_that_brings_its_blocks():
    shelf, blocks = Shelf(), Model().wanted()
    threading.Timer(0.1, shelf.hold, ("request", TICKET, blocks)).start()
    with shelf.lend(TICKET) as lent:
        assert lent is blocks


class Dying(Tcp):
    def send(self, link, buffers):
        link.send([next(iter(buffers))[:100]])
        raise TransferError("it died")


def test_a_node_that_dies_in_mid_transfer_is_an_error():
    into = blank((model := Model()).wanted())
    with prefill_node(model, transport=Dying()) as (stages, _), pytest.raises(OSError, match="closed"):
        fetch(into, node_of(into), stages, TICKET, Tcp())


def test_a_silent_node_is_an_error(monkeypatch):
    monkeypatch.setattr(link, "TIMEOUT", 0.2)
    with socket.create_server((HOST, 0)) as silent:
        assert_refused([[Address(*silent.getsockname())]], Model().wanted(), "silent for 0.2 seconds")


@pytest.mark.parametrize("noise", [b"GET / HTTP/1.1\r\n\r\n", b"\0\0\0\2{}", b"\0\0\0\0"])
def test_the_server_outlives_a_peer_with_another_protocol(noise):
    with prefill_node(Model()) as (((address,),), _):
        with socket.create_connection(address) as stranger:
            stranger.sendall(noise)
        with socket.create_connection(address) as reader:
            Link(reader).say(Call, Call(TICKET))
            assert Link(reader).hear(Answer).node.rank == ONLY


def test_it_listens_only_where_it_is_told_and_names_a_port_that_is_taken():
    with prefill_node(Model()) as (((address,),), shelf):
        assert address.host == HOST
        with pytest.raises(ConfigurationError, match=f"port {address.port}.*DLPATCH_TRANSPORT_ADDRESS"):
            CacheServer(address, node_of(Model().wanted()), shelf, Tcp())
