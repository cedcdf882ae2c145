"""Defines `Pack`, whose decorators declare patches."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping
from types import FrameType
from typing import TYPE_CHECKING, Any, TypedDict, TypeVar

from dlpatch.errors import DeclarationError, suggestion
from dlpatch.packs import declarations
from dlpatch.packs.patch import Condition, Feature, Kind, ModelRegistry, Patch, Site, Target, Undo, Watch

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["Pack"]

Declared = TypeVar("Declared")
Register = TypeVar("Register", bound=Callable[[Any, str, str], Undo])


class Options(TypedDict, total=False):
    """The options that every kind of patch takes beside its target and reason."""

    #: The engine's releases, such as ">=0.27,<0.35".
    versions: str | None
    #: The names of the vendors that the patch is for. None: every vendor.
    vendors: Iterable[str] | None
    #: Ranges of other distributions, or values of the vendor's facts.
    requires: Mapping[str, str] | None
    #: What would make the patch unnecessary. `status` shows it.
    remove_when: str | None
    #: Among the wrappers of one target, lower is outer.
    order: int
    #: False: off until named in DLPATCH_ENABLE. A callable is asked when patches are selected.
    enabled: bool | Callable[[], bool]
    #: Stands for the function's name in the id.
    name: str
    #: Says why the original's code cannot matter to a replacement, so that a change in it is no drift.
    independent: str | None
    #: `compare(original, replacement)` runs once on a release whose original has other code than the locked
    #: one. It returns true if the replacement still does the same job.
    compare: Callable[[Any, Any], object] | None
    #: The only feature that needs the patch.
    feature: Feature | None


class Pack:
    """A named set of patches for one engine. Making one registers it.

    `engine` is the import name of the distribution that activates and versions the pack. Every method
    raises `DeclarationError` for a malformed declaration, and the decorators return what they were given.
    """

    def __init__(self, name: str, engine: str) -> None:
        if not isinstance(name, str) or not name.replace("-", "_").isidentifier():
            raise DeclarationError(f"{name!r} is not a pack name. Use letters, digits, '_' and '-'.")
        if not isinstance(engine, str) or not all(part.isidentifier() for part in engine.split(".")):
            raise DeclarationError(
                f"The pack {name} has engine={engine!r}. Give an import name such as 'vllm'."
            )
        declaring = _caller().f_globals
        self.name = name
        self.engine = engine
        self.module: str = declaring.get("__name__", "__main__")
        self.file: str | None = declaring.get("__file__")
        self.patches: list[Patch] = []
        self.watches: list[Watch] = []
        self.registries: list[ModelRegistry] = []
        self.features: list[Feature] = []
        self.interfaces: set[str] = set()
        declarations.add_pack(self)

    def __repr__(self) -> str:
        return f"Pack({self.name!r}, engine={self.engine!r})"

    def wrap(self, target: str, *, reason: str, **options: Unpack[Options]) -> Callable[[Declared], Declared]:
        """Runs `function(original, *arguments)` in place of a function, method or property getter."""
        return self._decorator("wrap", Target.parse(target), reason, options)

    def replace(
        self, target: str, *, reason: str, **options: Unpack[Options]
    ) -> Callable[[Declared], Declared]:
        """Puts the decorated function or class in the target's place."""
        return self._decorator("replace", Target.parse(target), reason, options)

    def build(
        self, target: str, *, reason: str, **options: Unpack[Options]
    ) -> Callable[[Declared], Declared]:
        """Puts `function(original)` in the target's place, once the target's module is imported."""
        return self._decorator("build", Target.parse(target), reason, options)

    def add(self, target: str, *, reason: str, **options: Unpack[Options]) -> Callable[[Declared], Declared]:
        """Gives a module or class a new name. It is an error if the name exists."""
        return self._decorator("add", Target.parse(target), reason, options)

    def setup(
        self, subject: str, *, reason: str, **options: Unpack[Options]
    ) -> Callable[[Declared], Declared]:
        """Calls the function just before the engine is imported. It may return a callable that undoes it.

        Provisional. `subject` is what reports show as the target.
        """
        return self._decorator("setup", Target(subject), reason, options)

    def model(
        self, architecture: str, implementation: str, *, reason: str, **options: Unpack[Options]
    ) -> None:
        """Adds an architecture, or overrides the engine's class for one, with a lazy `module:Class`."""
        Target.parse(implementation)
        if not isinstance(architecture, str) or not architecture.strip():
            raise DeclarationError(
                f"The pack {self.name} declares the model {architecture!r}. "
                "Give the name of an architecture, such as 'LlamaForCausalLM'."
            )
        name = options.get("name", architecture)
        self._declare("model", Target(architecture), implementation, name, reason, options, _site())

    def model_registry(self, target: str, *, versions: str | None = None) -> Callable[[Register], Register]:
        """Declares how models reach the engine: `register(registry, architecture, implementation) -> undo`.

        Provisional. `registry` is the object that `target` names.
        """
        parsed, condition, site = Target.parse(target), _condition(versions, None, None), _site()

        def declare(register: Register) -> Register:
            self.registries.append(ModelRegistry(parsed, register, condition, site))
            return register

        return declare

    def watch(
        self, target: str, *, versions: str | None = None, reason: str = "", feature: Feature | None = None
    ) -> None:
        """Makes a name a seam, so that a change in its code counts as drift."""
        condition = _condition(versions, None, None)
        self.watches.append(
            Watch("watched", Target.parse(target), condition, reason, _feature(feature), _site())
        )

    def uses(
        self, target: str, *, versions: str | None = None, reason: str = "", feature: Feature | None = None
    ) -> Watch:
        """Makes a field, attribute or method a seam that must exist and keep its signature."""
        condition = _condition(versions, None, None)
        self.watches.append(
            Watch("used", Target.parse(target), condition, reason, _feature(feature), _site())
        )
        return self.watches[-1]

    def implements(self, target: str, *, reason: str) -> None:
        """Declares that the code of a method, or of a class's methods, cannot matter to the overrides."""
        _check(reason, {})
        self.interfaces.add(str(Target.parse(target)))

    def feature(self, name: str, *, entries: Iterable[str] = (), code: Iterable[str] = ()) -> Feature:
        """Declares a part of the pack that the engine can run without. Drift in its seams refuses it alone.

        A refused feature's patches are skipped, and its `entries` raise `DriftError` when they are called.
        An entry is a function or class of the engine, or a module, which stands for its classes. `code` names
        the pack's own modules, or `module:name`, that only the feature needs.
        """
        if not isinstance(name, str) or not name.strip():
            raise DeclarationError(f"The pack {self.name} declares the feature {name!r}. Give it a name.")
        feature = Feature(name, _places(entries), _places(code))
        self.features[:] = [*(other for other in self.features if other.name != name), feature]
        return feature

    def _decorator(
        self, kind: Kind, target: Target, reason: str, options: Options
    ) -> Callable[[Declared], Declared]:
        site = _site()

        def declare(declared: Declared) -> Declared:
            inner = _undecorated(declared)
            name = options.get("name", getattr(inner, "__name__", None))
            if not callable(inner) or not name:
                raise DeclarationError(
                    f"The pack {self.name} patches {target} with {declared!r}, which is not a function or "
                    "class with a name. Decorate one, or pass name=."
                )
            function = declared if kind in ("add", "replace") else inner
            self._declare(kind, target, function, name, reason, options, site)
            return declared

        return declare

    def _declare(
        self,
        kind: Kind,
        target: Target,
        function: object,
        name: str,
        reason: str,
        options: Options,
        site: Site,
    ) -> None:
        patch_id = f"{self.name}.{name}"
        module = _caller().f_globals.get("__name__", self.module)
        try:
            _check(reason, options)
            if kind not in ("replace", "build") and (options.get("independent") or options.get("compare")):
                raise DeclarationError("Only `replace` and `build` take independent= and compare=.")
            patch = Patch(
                id=patch_id,
                kind=kind,
                target=target,
                function=function,
                engine=self.engine,
                module=module,
                reason=reason,
                condition=_condition(
                    options.get("versions"), options.get("vendors"), options.get("requires")
                ),
                remove_when=options.get("remove_when"),
                order=options.get("order", 0),
                enabled=options.get("enabled", True),
                independent=options.get("independent"),
                compare=options.get("compare"),
                feature=_feature(options.get("feature")),
                site=site,
            )
            declarations.add_patch(self, patch)
        except DeclarationError as error:
            raise DeclarationError(f"Cannot declare {patch_id} for {target}. {error}") from None


def _caller() -> FrameType:
    """Returns the frame of the code that called into this module."""
    frame = sys._getframe(1)
    while frame.f_globals is globals() and frame.f_back:
        frame = frame.f_back
    return frame


def _site() -> Site:
    frame = _caller()
    return Site(frame.f_code.co_filename, frame.f_lineno)


def _places(texts: Iterable[str]) -> tuple[Target, ...]:
    """Parses targets, of which each may also be a module alone."""
    texts = [texts] if isinstance(texts, str) else texts
    return tuple(
        Target.parse(text) if ":" in text else Target(Target.parse(f"{text}:_").module) for text in texts
    )


def _feature(feature: Feature | None) -> Feature | None:
    if feature is not None and not isinstance(feature, Feature):
        raise DeclarationError(f"feature={feature!r} is not what pack.feature(...) returns.")
    return feature


def _undecorated(declared: object) -> object:
    if isinstance(declared, property):
        return declared.fget
    return declared.__func__ if isinstance(declared, (staticmethod, classmethod)) else declared


def _check(reason: str, options: Options) -> None:
    known = Options.__annotations__
    for option in options:
        if option not in known:
            raise DeclarationError(f"There is no option {option}{suggestion(option, known)}.")
    if not isinstance(reason, str) or not reason.strip():
        raise DeclarationError("reason= must say why the patch exists.")
    if not isinstance(options.get("order", 0), (int, float)):
        raise DeclarationError(f"order={options['order']!r} is not a number.")
    enabled = options.get("enabled", True)
    if not isinstance(enabled, bool) and not callable(enabled):
        raise DeclarationError(f"enabled={enabled!r} is neither a bool nor a callable.")
    independent, compare = options.get("independent"), options.get("compare")
    if independent is not None and not (isinstance(independent, str) and independent.strip()):
        raise DeclarationError("independent= must say why the original's code cannot matter.")
    if compare is not None and not callable(compare):
        raise DeclarationError(f"compare={compare!r} is not a function of the original and the replacement.")


def _condition(
    versions: str | None, vendors: Iterable[str] | None, requires: Mapping[str, str] | None
) -> Condition:
    if versions is vendors is requires is None:
        return Condition()
    from dlpatch.base.versions import VersionRange

    names = None if vendors is None else (vendors,) if isinstance(vendors, str) else tuple(vendors)
    if versions is not None and not isinstance(versions, str):
        raise DeclarationError(f"versions={versions!r} is not a range such as '>=0.27,<0.35'.")
    if names is not None and not (names and all(isinstance(name, str) for name in names)):
        raise DeclarationError(f"vendors={vendors!r} names no vendor. Leave it out to mean every vendor.")
    if not isinstance(requires or {}, Mapping):
        raise DeclarationError(f"requires={requires!r} is not a mapping such as {{'torch': '<2.9'}}.")
    for name, wanted in (requires or {}).items():
        if not isinstance(wanted, str):
            raise DeclarationError(f"requires[{name!r}] is {wanted!r}. Give a string such as '<2.9'.")
        if wanted.lstrip().startswith(("<", ">", "~")):
            VersionRange(wanted)
    return Condition(
        None if versions is None else VersionRange(versions),
        None if names is None else tuple(name.strip().lower() for name in names),
        dict(requires or {}),
    )
