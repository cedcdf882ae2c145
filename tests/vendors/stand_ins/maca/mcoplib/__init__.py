"""Stands in for mcoplib. Its ops are registered with torch, so torch itself holds calls to the schemas."""

import torch

from tests.vendors.stand_ins.runtime import kernel

_libraries = []


def op(namespace, schema):
    def register(function):
        _libraries.append(library := torch.library.Library(namespace, "FRAGMENT"))
        library.impl(library.define(schema), kernel(function), "CPU")
        return function

    return register
