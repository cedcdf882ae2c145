"""The generated part of docs/matrix.md. `python -m tools.matrix_table` writes it."""

from dlpatch.releases.catalogue import load_matrix
from dlpatch.releases.table import as_markdown
from tests.support.workshop import ROOT
from tools import rows

PAGE = ROOT / "docs/matrix.md"
BEGIN, END = "<!-- matrix:begin -->", "<!-- matrix:end -->"


def current_page():
    text = PAGE.read_text(encoding="utf-8")
    tables = f"{as_markdown(load_matrix())}\n\n{rows.as_markdown()}"
    return f"{text[: text.index(BEGIN)]}{BEGIN}\n{tables}\n{text[text.index(END) :]}"


if __name__ == "__main__":
    PAGE.write_text(current_page(), encoding="utf-8")
