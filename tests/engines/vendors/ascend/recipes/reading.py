"""Finds the recipes in vllm-ascend's tutorials, and in its nightly and weekly tests. Nothing is executed."""

import re
import shlex
from pathlib import Path
from string import Template

import yaml

from tests.engines.vendors.ascend.recipes.recipe import Recipe

_TUTORIALS, _TESTS = "docs/source/tutorials", ("tests/e2e/nightly", "tests/e2e/weekly")
_CODE_BLOCK = re.compile(r"^[ \t]*```.*\n((?s:.*?))^[ \t]*```", re.MULTILINE)
# A command goes on over a backslash, and inside quotes.
_COMMAND = re.compile(
    r"""^[ \t]*(?:nohup |exec |\w+=\S+ )*vllm serve((?:\\[ \t]*\n|'[^']*'|"(?:\\.|[^"])*"|[^\n#])*)""",
    re.MULTILINE,
)
_ASSIGNMENT = re.compile(r"^[ \t]*(export )?(\w+)=(\"[^\"\n]*\"|'[^'\n]*'|\S*)", re.MULTILINE)
_LAUNCHER = re.compile(r"launch_online_dp\.py\s.*?--dp-size (\d+)\s.*?--tp-size (\d+)", re.DOTALL)
_FLAG = re.compile(r"--[\w-]+ ")
_REDIRECTION = re.compile(r"\d?>.*|&|\|")


def read_recipes(checkout: Path) -> list[Recipe]:
    """Returns every command. Raises `FileNotFoundError` if the folder is no such checkout."""
    for folder in (_TUTORIALS, *_TESTS):
        if not (checkout / folder).is_dir():
            raise FileNotFoundError(f"{checkout} is not a checkout of vllm-ascend: it has no {folder}.")
    files = [(path, _in_page) for path in sorted((checkout / _TUTORIALS).rglob("*.md"))]
    files += [(path, _in_test) for folder in _TESTS for path in sorted((checkout / folder).rglob("*.yaml"))]
    return [
        Recipe.parse(f"{path.relative_to(checkout)}#{index}", words, environment)
        for path, read in files
        for index, (words, environment) in enumerate(read(path.read_text(encoding="utf-8-sig")), 1)
    ]


def _in_page(page):
    for block in _CODE_BLOCK.finditer(page):
        for command in _COMMAND.finditer(block[1]):
            before = page[: block.start(1) + command.start()]
            variables = {name: value.strip("\"'") for _, name, value in _ASSIGNMENT.findall(before)}
            exported = [name for export, name, _ in _ASSIGNMENT.findall(before[block.start(1) :]) if export]
            text = re.sub(r"\\[ \t]*\n", " ", command[1])
            variables |= _launchers_arguments(text, page[block.end() :])
            words = [_expand(word, variables) for word in shlex.split(text.rstrip("\\ "))]
            # The shell splits a variable that holds flags.
            words = [part for word in words for part in (word.split() if _FLAG.match(word) else [word])]
            end = next((at for at, word in enumerate(words) if _REDIRECTION.fullmatch(word)), None)
            yield words[:end], {name: _expand(variables[name], variables) for name in exported}


def _launchers_arguments(command, rest_of_page):
    """A launcher passes the sizes to the script. The connector's settings repeat them for each role."""
    role = "prefill" if "kv_producer" in command else "decode"
    own = re.search(rf'"{role}":\s*{{\s*"dp_size":\s*(\d+),[^}}]*"tp_size":\s*(\d+)', command)
    sizes = own or _LAUNCHER.search(rest_of_page)
    return {"_3": sizes[1], "_4": "0", "_7": sizes[2]} if sizes else {}


def _in_test(text):
    document = yaml.safe_load(text) or {}
    shared = document.get("env_common") or {}
    for case in document.get("test_cases") or []:
        extra = case.get("server_cmd_extra") or []
        for words in case.get("epd_server_cmds") or [[case["model"], *case.get("server_cmd", []), *extra]]:
            yield _expanded(words, case.get("envs"))
    for node in document.get("deployment") or []:
        yield _expanded(shlex.split(node["server_cmd"])[2:], shared | (node.get("envs") or {}))
    for node, template in zip(document.get("config") or [], document.get("templates") or [], strict=True):
        sizes = {name.upper(): value for name, value in node.items()}
        sizes |= {"DP_RANK": node.get("dp_rank_start", 0), "MODEL": document["model"]}
        yield _expanded([document["model"], *template["server_cmd_template"]], template.get("envs"), sizes)


def _expanded(words, environment, sizes=None):
    environment = {name: str(value) for name, value in (environment or {}).items()}
    return [_expand(str(word), environment | (sizes or {})) for word in words], environment


def _expand(word, variables):
    # `Template` takes no name that starts with a digit.
    return Template(re.sub(r"\$(\d)", r"$_\1", word)).safe_substitute(variables)
