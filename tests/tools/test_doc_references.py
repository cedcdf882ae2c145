"""What the docs link to, name or quote exists."""

import ast
import functools
import re
from urllib.parse import urlsplit

import pytest
from markdown_it import MarkdownIt

from tests.support.processes import ROOT, dlpatch, python

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/*/README.md")])
# The changelog names what is gone.
CURRENT_PAGES = [page for page in PAGES if page.name != "CHANGELOG.md"]
TOP_FOLDERS = (
    "dlpatch",
    "_dlpatch_entry",
    "tests",
    "tools",
    "benchmarks",
    "examples",
    "docs",
    ".ci",
    ".github",
)
# Files that the reader makes.
NOT_IN_THE_REPOSITORY = {"step_budget.py", "step_budget.lock", "PACK.lock"}


def page_id(page):
    return page.relative_to(ROOT).as_posix()


@functools.cache
def blocks(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def spans(page, *kinds):
    return [span for block in blocks(page) for span in block.children or () if span.type in kinds]


def links(page):
    """Returns the file and the anchor of each relative link and image."""
    addresses = [
        urlsplit(span.attrGet("href") or span.attrGet("src")) for span in spans(page, "link_open", "image")
    ]
    return [
        ((page.parent / address.path).resolve() if address.path else page, address.fragment)
        for address in addresses
        if not address.scheme
    ]


def anchors(page):
    """Returns the anchors that git hosts give to the headings."""
    tokens = blocks(page)
    headings = [
        tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open"
    ]
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@functools.cache
def repository_paths():
    files = [*ROOT.glob("*"), *(path for top in TOP_FOLDERS for path in (ROOT / top).rglob("*"))]
    return [f"/{page_id(path)}" for path in files if "__pycache__" not in path.parts]


@functools.cache
def source_strings():
    """Returns each string of the source, with a NUL where an f-string has a value."""
    files = [*ROOT.glob("dlpatch/**/*.py"), *ROOT.glob("_dlpatch_entry/**/*.py")]
    strings = []
    for node in (node for file in files for node in ast.walk(ast.parse(file.read_bytes()))):
        if isinstance(node, ast.JoinedStr):
            strings.append(
                "".join(part.value if isinstance(part, ast.Constant) else "\0" for part in node.values)
            )
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            strings.append(node.value)
    return strings


def in_order(fragments):
    return re.compile(".*".join(map(re.escape, fragments)), re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=page_id)
def test_relative_links_and_anchors_resolve(page):
    broken = [
        f"{target}#{anchor}"
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_the_readme_links_to_every_page():
    linked = {target for target, _ in links(ROOT / "README.md")}
    assert set(ROOT.glob("docs/**/*.md")) - linked == set()


@pytest.mark.parametrize("page", CURRENT_PAGES, ids=page_id)
def test_the_paths_that_a_page_names_exist(page):
    """A path may be given from a folder that the text names. ENGINE stands for each engine."""
    inline = [span.content for span in spans(page, "code_inline")]
    code = " ".join([*inline, *(block.content for block in blocks(page) if block.info in ("sh", "python"))])
    whole = re.findall(rf"(?<![\w/.-])(?:{'|'.join(map(re.escape, TOP_FOLDERS))})/[\w./-]*", code)
    short = [text for text in inline if re.fullmatch(r"\w[\w./-]*(/|\.(py|c|h|toml|lock|yml|md))", text)]
    paths = {
        f"/{path.replace('ENGINE', engine).rstrip('/')}"
        for path in {*whole, *short} - NOT_IN_THE_REPOSITORY
        for engine in ("lmdeploy", "vllm", "sglang")
    }
    assert [path for path in sorted(paths) if not any(p.endswith(path) for p in repository_paths())] == []


def test_the_patches_that_the_docs_name_exist():
    script = """
from dlpatch.cli.matrix import built_in_packs
print(*(patch.id for pack in built_in_packs() for patch in pack.patches))
"""
    ids = set(python("-c", script).stdout.split())
    packs = "|".join({patch_id.partition(".")[0] for patch_id in ids})
    code = {span.content for page in CURRENT_PAGES for span in spans(page, "code_inline")}
    named = {text for text in code if re.fullmatch(rf"({packs})\.(?!lock$)\w+", text)}
    assert "vllm.isolate_cached_prefill" in named
    assert named - ids == set()


def test_each_message_on_the_troubleshooting_page_is_in_the_source():
    """A message is the first cell of a row. `...` stands for the parts that vary."""
    tokens = blocks(ROOT / "docs/use/troubleshooting.md")
    cells = [
        tokens[i + 2]
        for i, token in enumerate(tokens)
        if token.type == "tr_open" and tokens[i + 1].tag == "td"
    ]
    messages = [span.content for cell in cells for span in cell.children if span.type == "code_inline"]
    assert len(messages) >= len(cells) > 0
    patterns = {message: in_order(part.strip() for part in message.split("...")) for message in messages}
    assert [
        message for message, found in patterns.items() if not any(map(found.search, source_strings()))
    ] == []


@pytest.mark.network
@pytest.mark.slow
def test_the_readme_shows_what_scan_prints(tmp_path):
    (example,) = [block.content for block in blocks(ROOT / "README.md") if block.info == "console"]
    command, _, shown = example.partition("\n")
    (tmp_path / "my_plugin").mkdir()
    (tmp_path / "my_plugin/steps.py").write_text(
        "from vllm.v1.core.sched.output import SchedulerOutput\n\n\n"
        "def shared_blocks(step: SchedulerOutput):\n    return step.num_common_prefix_blocks\n"
    )
    assert dlpatch(*command.split()[2:], cwd=tmp_path, code=1).stdout == shown
