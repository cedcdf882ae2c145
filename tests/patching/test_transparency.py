"""Transparent: what a patched object keeps of the original."""

import pytest

SHAPES = """
    import contextlib, functools, math

    def plain(a, /, b: int = 2, *rest, original=None, **more) -> int:
        '''Documented.'''
        return a + b + (original or 0)
    plain.marker = "kept"

    async def coroutine(x): return x
    def generator(x):
        sent = yield x
        return sent
    LOG = []
    async def stream(x):
        try:
            sent = yield x
            yield sent
        except KeyError:
            yield "caught"
        finally:
            LOG.append("closed")

    @functools.lru_cache
    def cached(x): return x

    @contextlib.contextmanager
    def managed(x): yield x

    class Thing:
        def method(self, x): return x
        @classmethod
        def of_class(cls, x): return cls.__name__, x
        @staticmethod
        def static(x): return x
        @property
        def value(self): return self._value
        @value.setter
        def value(self, new): self._value = new
        @functools.cached_property
        def once(self): return object()
        partial = functools.partialmethod(method, 5)
        builtin = math.floor

    class Sub(Thing): ...
    instance = Thing()
"""
FUNCTIONS = ["plain", "coroutine", "generator", "stream", "cached", "managed"]
METHODS = ["Thing.method", "Thing.of_class", "Thing.static"]
PASS_THROUGH = f"""
    CALLS = []
    for path in {[*FUNCTIONS, *METHODS, "Thing.value", "Thing.once", "Thing.partial", "Thing.builtin"]}:
        @pack.wrap(f"toy.shapes:{{path}}", reason="r", name=path)
        def note(original, *args, **kwargs):
            CALLS.append(args)
            return original(*args, **kwargs)
"""


@pytest.fixture
def project(project):
    project.write({"toy/shapes.py": SHAPES})
    return project


def test_wrapped_callables_look_the_same_and_pickle(project):
    project.pack(PASS_THROUGH)
    project.python(f"""
        import inspect, operator, pickle, toy.shapes
        def functions():
            return operator.attrgetter(*{FUNCTIONS + METHODS})(toy.shapes)
        def metadata(f):
            kinds = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
            return inspect.signature(f), f.__name__, f.__qualname__, f.__module__, f.__doc__, [
                is_kind(f) for is_kind in (*kinds, inspect.ismethod)
            ]
        originals = functions()
        import acme
        for original, patched in zip(originals, functions()):
            assert patched != original and metadata(patched) == metadata(original), original
            assert pickle.loads(pickle.dumps(patched)) == patched
        assert toy.shapes.plain.marker == "kept"
        assert inspect.getfullargspec(toy.shapes.plain) == inspect.getfullargspec(originals[0])
        assert len({{id(function.__code__) for function in functions()}}) == len(originals)
    """)


def test_wrapped_callables_behave_the_same(project):
    project.pack(PASS_THROUGH)
    project.python("""
        import asyncio, acme
        from toy.shapes import *
        assert plain(1, original=10) == 13 and asyncio.run(coroutine(1)) == 1
        running = generator(1)
        assert next(running) == 1
        try:
            running.send("back")
        except StopIteration as stop:
            assert stop.value == "back"

        async def drive():
            first, second = stream(1), stream(1)
            assert (await anext(first), await first.asend("sent")) == (1, "sent")
            await first.aclose()
            assert LOG == ["closed"]
            assert (await anext(second), await second.athrow(KeyError())) == (1, "caught")
            assert [item async for item in second] == []
        asyncio.run(drive())

        assert cached(1) == cached(1) and cached.cache_info().hits == 1
        with managed(1) as value:
            assert value == 1
        thing = Sub()
        thing.value = 4
        del acme.CALLS[:]
        assert (thing.method(1), thing.of_class(2), thing.static(3), thing.value) == (1, ("Sub", 2), 3, 4)
        assert thing.once is thing.once and (thing.partial(), thing.builtin(6.5)) == (5, 6)
        assert acme.CALLS == [(thing, 1), (Sub, 2), (3,), (thing,), (thing,), (thing,), (6.5,)]
    """)


def test_replacements_take_the_name_and_binding_and_show_their_own_signature(project):
    project.pack("""
        @pack.replace("toy.shapes:Thing.of_class", reason="r")
        def new_of_class(klass, x, extra=1): return klass, x + extra

        @pack.replace("toy.shapes:Thing.static", reason="r")
        @staticmethod
        def new_static(x): return -x

        @pack.replace("toy.shapes:Thing.value", reason="r")
        def new_value(self): return -self._value

        @pack.replace("toy.shapes:generator", reason="r")
        def new_generator(x, extra=1): return iter([x, extra])

        @pack.add("toy.shapes:Thing.added", reason="r")
        @classmethod
        def new_name(cls): return cls

        @pack.wrap("toy.shapes:instance.method", reason="r")
        def one_instance(original, x): return original(x) + 1
    """)
    project.python("""
        import inspect, pickle, acme, dlpatch
        from toy.shapes import *
        thing = Sub()
        thing.value = 4
        assert (thing.of_class(1), thing.static(1), thing.value, thing.added()) == ((Sub, 2), -1, -4, Sub)
        assert str(inspect.signature(Thing.of_class)) == "(x, extra=1)"
        assert Thing.of_class.__name__ == "of_class"
        assert inspect.isgeneratorfunction(generator) and list(generator(0)) == [0, 1]
        assert str(inspect.signature(generator)) == "(x, extra=1)"
        for function in (Thing.of_class, Thing.static, Thing.added, generator, acme.new_generator):
            assert pickle.loads(pickle.dumps(function)) == function
        assert (instance.method(1), thing.method(1)) == (2, 1)
        dlpatch.revert()
        assert vars(instance) == {}
    """)


def test_a_plain_replacement_of_an_async_function_is_refused(project):
    project.pack('@pack.replace("toy.shapes:coroutine", reason="r")\ndef bad(x): ...')
    project.python("import acme\nwith refused('acme.bad', 'an async function'):\n    import toy.shapes")


@pytest.mark.torch
@pytest.mark.slow
def test_patches_hold_under_torch_compile_and_device_contexts(project):
    # More wrappers than Dynamo's recompile limit allows one code object.
    functions = "".join(f"def f{index}(x): return x + {index}\n" for index in range(10))
    project.write({"toy/many.py": functions + "from toy.ops import Layer\nclass Child(Layer): ..."})
    project.pack("""
        for path in [*(f"f{index}" for index in range(10)), "Child.forward"]:
            @pack.wrap(f"toy.many:{path}", reason="r", name=path)
            def times_ten(original, *args, **kwargs): return original(*args, **kwargs) * 10

        @pack.replace("toy.ops:scale", reason="r")
        def scale(x, factor=2): return x - factor

        @pack.wrap("torch.nn.functional:softsign", reason="r")
        @pack.wrap("torch:neg", reason="r")
        @pack.wrap("torch:zeros", reason="r")
        def plus_one(original, *args, **kwargs): return original(*args, **kwargs) + 1
    """)
    project.python("""
        import torch, acme, toy.many, toy.user
        with torch.device("meta"):
            assert torch.zeros(1).is_meta
        child, x = toy.many.Child(), torch.ones(())
        cases = {getattr(toy.many, f"f{index}"): 10 + 10 * index for index in range(10)}
        cases |= {lambda x: child.forward(x): 10, toy.user.run: -1, lambda x: torch.neg(x): 0}
        cases |= {lambda x: torch.nn.functional.softsign(x): 1.5}
        for function, expected in cases.items():
            assert function(x) == expected
            assert torch.compile(function, fullgraph=True, backend="eager")(x) == expected, expected
    """)
