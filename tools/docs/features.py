"""Generates the tables of features and of models from the engines' support tables."""

import importlib
from collections.abc import Iterator, Mapping

from dlpatch.engines.shared.features import DEPLOYMENT, FAMILIES, QUANTISED, RUNNING, SAMPLING, TITLES
from dlpatch.engines.shared.support import Absent, Refused, Support, Works
from dlpatch.releases.catalogue import EVIDENCE, load_matrix
from tools.docs.markdown import table
from tools.evidence import Record, read_record

__all__ = ["engine_details", "feature_cell", "features", "formats", "model_cell", "models"]

_GROUPS = {"Sampling": SAMPLING, "Scheduling and workers": RUNNING, "Deployment": DEPLOYMENT}
_COLUMNS = {"offline": "Offline", "chat": "Chat", "completions": "Completions"}
_WORDS: Mapping[type, str] = {Works: "yes", Refused: "refused", Absent: "n/a"}
_SCOPES = {
    "offline": "offline",
    "server": "in the server",
    "chat": "in chat",
    "completions": "in completions",
} | {family: f"for {title}" for family, title in FAMILIES.items()}


def features() -> str:
    """Returns one table with a column for each engine, and then the details of each engine."""
    supports = [_support(engine) for engine in load_matrix().engines]
    rows = []
    for group, titles in _GROUPS.items():
        rows.append([f"**{group}**", *[""] * len(supports)])
        for feature, title in titles.items():
            rows.append([title, *(feature_cell(support, feature) for support in supports)])
    overview = table(["Feature", *(support.engine for support in supports)], rows)
    return "\n\n".join([overview, *map(engine_details, supports)])


def feature_cell(support: Support, feature: str) -> str:
    """Sums up a feature over all interfaces and model families, in one word."""
    scopes = [*_COLUMNS, *(family for family in FAMILIES if f"{family}:{feature}" in support.rows)]
    rows = [support.row(feature, scope) for scope in scopes]
    if any(isinstance(row, Works) for row in rows):
        return "yes" if all(isinstance(row, Works) and not row.note for row in rows) else "partly"
    return "refused" if any(isinstance(row, Refused) for row in rows) else "n/a"


def engine_details(support: Support) -> str:
    """Returns the section that explains an engine's column, and lists the rows that only it has."""
    parts = [f"## {support.engine}"]
    if by_interface := list(_interface_rows(support)):
        parts.append(table(["Where the interfaces differ", *_COLUMNS.values()], by_interface))
    headers = {
        Works: ["Works", "Limits"],
        Refused: ["Refused", "Why, and what to do"],
        Absent: [f"Not in {support.engine}", "Why"],
    }
    for kind, header in headers.items():
        if rows := _rows_by_explanation(support, kind):
            parts.append(table(header, rows))
    return "\n\n".join(parts)


def models() -> str:
    """Returns the evidence for each model family, in the newest release of each engine."""
    return _evidence("Family", {key: title for key, title in FAMILIES.items() if key not in QUANTISED})


def formats() -> str:
    """Returns the same for each quantised format."""
    return _evidence("Format", QUANTISED)


def _evidence(heading: str, families: Mapping[str, str]) -> str:
    matrix, record = load_matrix(), read_record()
    rows = []
    for family, title in families.items():
        for position, engine in enumerate(matrix.engines.values()):
            row = _support(engine.name).row(family)
            if isinstance(row, Works):
                cells = [model_cell(record, engine.name, engine.newest, v, family) for v in matrix.vendors]
            else:
                cells = ["refused" if isinstance(row, Refused) else "not in the engine"] * len(matrix.vendors)
            rows.append([title if position == 0 else "", f"{engine.name} {engine.newest}", *cells])
    return table([heading, "Engine", *matrix.vendors], rows)


def model_cell(record: Record, engine: str, version: str, vendor: str, family: str) -> str:
    """Returns the strongest evidence for a family. A recorded failure counts more than any pass."""
    results = [
        (setup.evidence, families[family])
        for setup, families in record.items()
        if (setup.engine, setup.version, setup.vendor) == (engine, version, vendor) and family in families
    ]
    if not all(has_passed for _, has_passed in results):
        return "fails"
    return min((evidence for evidence, _ in results), key=list(EVIDENCE).index, default="not run")


def _support(engine: str) -> Support:
    support: Support = importlib.import_module(f"dlpatch.engines.{engine}.support").SUPPORT
    return support


def _word(row: Works | Absent | Refused) -> str:
    return _WORDS[type(row)]


def _explanation(row: Works | Absent | Refused) -> str:
    if isinstance(row, Works):
        return row.note
    return f"{row.why} {row.remedy}".strip() if isinstance(row, Refused) else row.why


def _interface_rows(support: Support) -> Iterator[list[str]]:
    for feature, title in TITLES.items():
        words = [_word(support.row(feature, interface)) for interface in _COLUMNS]
        if len(set(words)) > 1:
            yield [title, *words]


def _rows_by_explanation(support: Support, kind: type) -> list[list[str]]:
    """Returns a row for each explanation, with all the features that share it."""
    titles: dict[str, list[str]] = {}
    for key, row in support.rows.items():
        scope, _, feature = key.rpartition(":")
        if isinstance(row, kind) and (_explanation(row) or feature not in TITLES):
            title = f"{support.title(key)}, {_SCOPES[scope]}" if scope else support.title(key)
            titles.setdefault(_explanation(row), []).append(title)
    return [["; ".join(shared), explanation] for explanation, shared in titles.items()]
