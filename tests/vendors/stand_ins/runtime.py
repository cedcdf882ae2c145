"""A torch module like `torch.cuda`, whose graphs freeze what real ones do: addresses and host numbers.

As on a device, a capture has no effects: they come with each replay.
"""

import functools
import threading
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

MEMORY = 1 << 30
READS_ON_THE_HOST = {"item", "_local_scalar_dense", "is_nonzero", "nonzero", "masked_select", "lift_fresh"}

_thread = threading.local()


def _storages(tree):
    return {leaf.untyped_storage().data_ptr() for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)}


class _Mode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        # The default imports torch's compiler, which takes seconds.
        return False


class _WithoutEffects(_Mode):
    """Runs ops to learn their results' shapes, and drops each write to memory from before the capture."""

    def __init__(self):
        super().__init__()
        self.allocated = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, schema = kwargs or {}, op._schema
        given = dict(zip((argument.name for argument in schema.arguments), args, strict=False), **kwargs)
        written = [given.get(a.name) for a in schema.arguments if a.alias_info and a.alias_info.is_write]
        if not _storages(written) <= self.allocated and torch.Tag.inplace_view not in op.tags:
            return tuple(written) if len(schema.returns) > 1 else written[0] if schema.returns else None
        result = op(*args, **kwargs)
        # lift_fresh returns its argument, which is a new constant.
        inputs = set() if op.overloadpacket.__name__ == "lift_fresh" else _storages((args, kwargs))
        self.allocated |= _storages(result) - inputs
        return result


class Graph(_Mode):
    def __init__(self):
        super().__init__()
        self.launches, self.is_captured = [], False
        self.without_effects = _WithoutEffects()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket.__name__ in READS_ON_THE_HOST:
            raise RuntimeError(f"{op} passes data between host and device, which a graph cannot capture")
        if torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs or {})
        return self.launch(op, args, kwargs or {})

    def launch(self, function, args, kwargs):
        with _disable_current_modes(), _capturing(None):
            frozen = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs))
            with self.without_effects:
                result = function(*args, **kwargs)
            outputs = [leaf.detach() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        self.launches.append((function, *frozen, outputs))
        return result

    def pool(self):
        if not self.is_captured:
            raise RuntimeError("pool() without a preceding successful capture")

    def reset(self):
        self.launches.clear()

    def replay(self):
        for function, args, kwargs, outputs in self.launches:
            leaves = tree_leaves(function(*args, **kwargs))
            # A collective returns its work, which a device orders before the next launch.
            for work in (leaf for leaf in leaves if isinstance(leaf, torch.ScriptObject)):
                work.wait()
            results = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
            for output, result in zip(outputs, results, strict=True):
                if output.data_ptr() != result.data_ptr():
                    output.copy_(result)


class Event:
    def __init__(self, enable_timing=False, blocking=False, interprocess=False): ...

    def record(self, stream=None):
        assert stream is None or type(stream) is Stream, f"{stream!r} is not a stream"

    wait = record

    def query(self):
        return True

    def synchronize(self): ...


class Stream:
    """It does its work at once, but takes only its own kind of stream and event, as a real one does."""

    def __init__(self, device=None, priority=0): ...

    def record_event(self):
        return Event()

    def wait_event(self, event):
        assert type(event) is Event, f"{event!r} is not an event"

    def wait_stream(self, stream):
        assert type(stream) is Stream, f"{stream!r} is not a stream"

    def query(self):
        return True

    def synchronize(self): ...


class Runtime:
    Event, Stream, _default_stream = Event, Stream, Stream()

    capture_fails = None

    def __init__(self, graph_class):
        setattr(self, graph_class, Graph)

    def default_stream(self, device=None):
        return self._default_stream

    def current_stream(self, device=None):
        return getattr(_thread, "stream", self._default_stream)

    @contextmanager
    def stream(self, stream):
        assert type(stream) is Stream, f"{stream!r} is not a stream"
        outer, _thread.stream = self.current_stream(), stream
        try:
            yield
        finally:
            _thread.stream = outer

    def __getattr__(self, name):
        return getattr(torch.cpu, name)

    def device_count(self):
        return 2

    def mem_get_info(self):
        return MEMORY, MEMORY

    def graph_pool_handle(self):
        return object()

    @contextmanager
    def graph(self, graph, pool=None, stream=None, capture_error_mode="global"):
        assert capture_error_mode in ("global", "thread_local", "relaxed")
        # As in torch, only a capture that begins and ends well gives the stream back.
        outer, _thread.stream = self.current_stream(), Stream()
        if self.capture_fails == "begin":
            raise RuntimeError("the capture cannot begin")
        with _capturing(graph), graph:
            yield
        if self.capture_fails == "end":
            raise RuntimeError("the capture cannot end")
        graph.is_captured, _thread.stream = True, outer


@contextmanager
def _capturing(graph):
    outer, _thread.capturing = getattr(_thread, "capturing", None), graph
    try:
        yield
    finally:
        _thread.capturing = outer


def opaque_kernel(function):
    """Makes `function` one launch that returns nothing. It writes past torch, so no capture may run it."""

    @functools.wraps(function)
    def launch(*args, **kwargs):
        if graph := getattr(_thread, "capturing", None):
            graph.launches.append((function, args, kwargs, []))
        else:
            function(*args, **kwargs)

    return launch


def kernel(function):
    """Makes `function` one launch, which a graph records whole. It refuses an empty tensor."""

    def run(*args, **kwargs):
        first = next(value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor))
        assert first.numel(), f"{function.__name__} was launched on an empty tensor"
        return function(*args, **kwargs)

    @functools.wraps(function)
    def launch(*args, **kwargs):
        graph = getattr(_thread, "capturing", None)
        return graph.launch(run, args, kwargs) if graph else run(*args, **kwargs)

    return launch
