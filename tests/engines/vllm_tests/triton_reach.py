"""Which of vLLM's Triton kernels a workload can reach. This runs in the engine's process.

A kernel counts as reachable if a function that ran names it, whether or not that branch was taken.
"""

import ast
import re
import sys
from functools import cache
from pathlib import Path

#: The parts of vLLM that a worker's runner and sampler are made of.
RUNNER_FOLDERS = ("v1/worker", "v1/sample", "v1/spec_decode", "v1/structured_output")
#: The decorator of a kernel, or of a function that stands for one.
_LAUNCHES = re.compile(r"triton\.jit|triton_kernel_dispatcher")


def runner_kernels(llm):
    """The Triton kernels of vLLM's own runners and samplers, by file."""
    paths = [path for folder in RUNNER_FOLDERS for path in (_root() / folder).rglob("*.py")]
    return {str(path.relative_to(_root())): sorted(_kernels(path)) for path in paths if _kernels(path)}


def reach(llm, requests):
    """The files of vLLM whose functions ran, and the kernels that those functions name."""
    from tests.engines.vllm_tests.driver import driver

    ran = set()
    sys.setprofile(lambda frame, event, _: event == "call" and ran.add(frame.f_code))
    try:
        driver.generate(llm, requests)
    finally:
        sys.setprofile(None)
    ours = [code for code in ran if Path(code.co_filename).is_relative_to(_root())]
    files = {str(Path(code.co_filename).relative_to(_root())) for code in ours if code.co_name != "<module>"}
    return files, {kernel for code in ours if code.co_name != "<module>" for kernel in named_by(code)}


def named_by_a_known_launcher(llm):
    from vllm.v1.sample.ops.topk_topp_triton import apply_top_k_top_p_triton

    return named_by(apply_top_k_top_p_triton.__code__)


def named_by(code):
    return set(code.co_names) & _kernels_in_scope(Path(code.co_filename))


@cache
def _kernels_in_scope(path):
    """Those that the module defines or imports."""
    found = set(_kernels(path))
    for node in ast.walk(_tree(path)):
        if isinstance(node, ast.ImportFrom) and node.module:
            base = path.parents[node.level - 1] if node.level else _root().parent
            source = base / f"{node.module.replace('.', '/')}.py"
            if source.is_relative_to(_root()) and source.exists():
                found |= {name.asname or name.name for name in node.names if name.name in _kernels(source)}
    return found


@cache
def _kernels(path):
    if "triton.jit" not in path.read_text():
        return set()
    functions = [node for node in ast.walk(_tree(path)) if isinstance(node, ast.FunctionDef)]
    return {f.name for f in functions if any(_LAUNCHES.search(ast.unparse(d)) for d in f.decorator_list)}


def _tree(path):
    return ast.parse(path.read_text())


def _root():
    return Path(sys.modules["vllm"].__file__).parent
