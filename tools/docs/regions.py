"""Fills the generated regions of a page with cog. A region names one of `GENERATORS`:

<!-- [[[cog cog.out(variables()) ]]] -->
<!-- [[[end]]] -->

Generated text has no links, so that a region can move to any page.
"""

import io
from collections.abc import Callable
from pathlib import Path

from cogapp import Cog
from cogapp.options import Markers

from dlpatch import env
from tools import rows
from tools.docs import api, architectures, features, releases
from tools.docs.markdown import table

__all__ = ["GENERATORS", "pages", "regenerate"]

_ROOT = Path(__file__).parents[2]


def _variables() -> str:
    return table(["Variable", "Meaning"], [[f"`{each.name}`", each.help] for each in env.VARIABLES])


GENERATORS: dict[str, Callable[[], str]] = {
    "version_matrix": releases.version_matrix,
    "support_windows": releases.support_windows,
    "retiring_patches": releases.retiring_patches,
    "suite_rows": rows.as_markdown,
    "variables": _variables,
    "models": features.models,
    "formats": features.formats,
    "survey_counts": architectures.counts,
    "survey_results": architectures.results,
    "features": features.features,
    "patching_api": api.patching_api,
    "vendor_api": api.vendor_api,
    "op_contracts": api.op_contracts,
}


def pages() -> list[Path]:
    return [_ROOT / "README.md", *sorted((_ROOT / "docs").rglob("*.md"))]


def regenerate(page: Path) -> str:
    """Returns the text that the page should have."""
    output, cog = io.StringIO(), Cog()
    # cog's own marker, "]]]", also ends some type annotations in the API reference.
    cog.options.markers = Markers("[[[cog", "]]] -->", "[[[end]]]")
    cog.process_file(io.StringIO(page.read_text(encoding="utf-8")), output, str(page), dict(GENERATORS))
    return output.getvalue()
