"""The architectures that an installed engine and transformers both have.

The registries are read from source. That takes no import, and SGLang's live registry leaves out every model
whose module fails to import, which the survey must see.
"""

import ast
import re
import runpy
from functools import cache
from importlib.util import find_spec
from pathlib import Path

_GENERATIVE = ("MODEL_FOR_CAUSAL_LM_MAPPING_NAMES", "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES")
# It adds speech models, and a few that also take images.
_MULTIMODAL = "MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES"

# Drafters run only beside another model, and diffusion models do not write from left to right.
_NO_GREEDY_TOKENS = "AssistantFor|Diffusion"


@cache
def shared_architectures(engine) -> dict[str, str]:
    """Returns the name of transformers' class, by the name that the engine and a checkpoint use."""
    registered = registered_architectures(engine)
    classes = {_loosely(name): name for name in transformers_architectures()}
    shared = {name: classes[_loosely(name)] for name in sorted(registered) if _loosely(name) in classes}
    return {name: match for name, match in shared.items() if name == match or match not in registered}


def registered_architectures(engine) -> set[str]:
    return {"lmdeploy": _lmdeploy, "vllm": _vllm, "sglang": _sglang}[engine](_package(engine))


def transformers_architectures() -> set[str]:
    """Returns the classes that generate text from text, or from text and images."""
    models = _package("transformers") / "models"
    tables = _assignments(models / "auto/modeling_auto.py")
    names = {name for table in _GENERATIVE for _, name in _pairs(tables[table])}
    for model_type, name in _pairs(tables[_MULTIMODAL]):
        if any(
            "vision_config" in path.read_text() for path in models.glob(f"{model_type}/configuration_*.py")
        ):
            names.add(name)
    return {name for name in names if not re.search(_NO_GREEDY_TOKENS, name)}


def _lmdeploy(package):
    return set(runpy.run_path(str(package / "pytorch/models/module_map.py"))["MODULE_MAP"])


def _vllm(package):
    tables = _assignments(package / "model_executor/models/registry.py")
    return {key.value for part in tables["_VLLM_MODELS"].values for key in tables[part.id].keys}


def _sglang(package):
    sources = (path.read_text() for path in package.glob("srt/models/*.py"))
    entries = (entry for text in sources for entry in re.findall(r"^EntryClass = (\[[^]]*|.*)", text, re.M))
    return {name for entry in entries for name in re.findall(r"\w+", re.sub("#.*", "", entry))}


def _loosely(name):
    """Published checkpoints say PhiMoEForCausalLM, for instance, where transformers has PhimoeForCausalLM."""
    return name.lower().replace("_", "")


def _package(name):
    return Path(find_spec(name).origin).parent


def _assignments(path):
    statements = [node for node in ast.parse(path.read_text()).body if isinstance(node, ast.Assign)]
    return {ast.unparse(node.targets[0]): node.value for node in statements}


def _pairs(table):
    return [ast.literal_eval(row) for row in table.args[0].elts if isinstance(row, ast.Tuple)]
