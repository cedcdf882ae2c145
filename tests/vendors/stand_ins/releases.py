"""Lets a stand-in follow one release of its library: the one whose metadata comes first on the path."""

import functools
import inspect
from importlib import metadata

from packaging.version import Version


def is_before(library, release):
    return Version(metadata.version(library)).release < Version(release).release


def gained(library, release, *names):
    """Takes these parameters away from a function in the releases before `release`."""

    def decorate(function):
        if not is_before(library, release):
            return function
        whole = inspect.signature(function)
        older = whole.replace(
            parameters=[each for each in whole.parameters.values() if each.name not in names]
        )

        @functools.wraps(function)
        def call(*args, **kwargs):
            older.bind(*args, **kwargs)
            return function(*args, **kwargs)

        call.__signature__ = older
        return call

    return decorate
