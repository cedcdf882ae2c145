"""Reads from SGLang's source which Triton kernels its scheduler, runner and sampler can launch."""

import ast
from functools import cache
from importlib.util import find_spec
from pathlib import Path

RUNNER = (
    "constrained/xgrammar_backend.py",
    "layers/log*_processor.py",
    "layers/sampler.py",
    "layers/vocab_parallel_embedding.py",
    "managers/overlap_utils.py",
    "managers/schedule*.py",
    "managers/tp_worker.py",
    "mem_cache/allocation.py",
    "mem_cache/allocator/paged.py",
    "mem_cache/common.py",
    "model_executor/forward_batch*.py",
    "model_executor/model_runner.py",
    "model_executor/runner/eager_runner.py",
    "sampling/**/*.py",
)
SITE = Path(next(iter(find_spec("sglang").submodule_search_locations))).parent


def _is_kernel(function):
    return any("triton.jit" in ast.unparse(decorator) for decorator in function.decorator_list)


def _names(tree):
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


@cache
def _functions(path):
    """Returns the functions of a module, if it defines kernels."""
    source = path.read_text() if path.exists() else ""
    nodes = ast.parse(source).body if "triton.jit" in source else []
    return {node.name: node for node in nodes if isinstance(node, ast.FunctionDef)}


def _launched_by(path, name):
    functions, waiting, visited = _functions(path), [name], set()
    while waiting:
        name = waiting.pop()
        if name in functions and name not in visited:
            visited.add(name)
            if not _is_kernel(functions[name]):
                waiting += _names(functions[name])
    return {name for name in visited if _is_kernel(functions[name])}


def reachable_kernels():
    """Maps each kernel to the runner's modules that use it, directly or through a function beside it."""
    users = {}
    for path in (path for pattern in RUNNER for path in (SITE / "sglang/srt").glob(pattern)):
        tree = ast.parse(path.read_text())
        used = _names(tree)
        sources = [(path, name) for name in used] + [
            (SITE / f"{node.module.replace('.', '/')}.py", alias.name)
            for node in ast.walk(tree)
            if isinstance(node, ast.ImportFrom) and node.module
            for alias in node.names
            if (alias.asname or alias.name) in used
        ]
        for source, name in sources:
            for kernel in _launched_by(source, name):
                users.setdefault(f"{source.stem}.{kernel}", set()).add(path.name)
    return users
