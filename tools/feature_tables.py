"""The tables of features and models in the docs.

    python -m tools.feature_tables [--record]

rewrites them. `--record` first takes this machine's runs of the suite into evidence.json.
"""

import argparse
import json
import re
from pathlib import Path

from dlpatch.engines.shared.features import FAMILIES, FEATURES
from dlpatch.releases.catalogue import load_matrix
from tests.engines.harness import results
from tests.engines.harness.protocol import ENGINES, Refused, load_driver

SUITE = Path(__file__).parents[1] / "tests" / "engines"
DOCS = SUITE.parents[1] / "docs"
EVIDENCE = SUITE / "evidence.json"
SCOPES = {
    "": "",
    "offline": " offline",
    "server": " in the server",
    "chat": " in chat completions",
    "completions": " in completions",
} | {family: f" for {name}" for family, name in FAMILIES.items()}


def features_table(engine):
    driver = load_driver(engine)
    rows = [(name, *_support(driver, feature)) for feature, name in FEATURES.items()]
    rows += [(name, "works", "") for name in driver.own_features]
    rows += [(FAMILIES[key], _verdict(gap), gap.why) for key, gap in driver.gaps.items() if key in FAMILIES]
    rows += [(refusal.feature, "refused at start-up", refusal.why) for refusal in driver.start_refusals]
    return _table(["Feature", "State", "Why"], rows)


def models_table():
    matrix, evidence = load_matrix(), json.loads(EVIDENCE.read_text())
    rows = []
    for family, name in FAMILIES.items():
        for engine in ENGINES:
            newest = matrix.engines[engine].newest
            cells = [
                evidence.get(f"{engine} {newest} {vendor} {family}", "not run") for vendor in matrix.vendors
            ]
            if gap := load_driver(engine).gap(family):
                cells = [_verdict(gap)] * len(cells)
            rows.append((name if engine == ENGINES[0] else "", f"{engine} {newest}", *cells))
    return _table(["Family", "Engine", *matrix.vendors], rows)


def pages() -> dict[Path, str]:
    """What each page should say now."""
    tables = {DOCS / f"{engine}.md": ("features", features_table(engine)) for engine in ENGINES}
    tables[DOCS / "models.md"] = ("models", models_table())
    return {path: _filled(path, *table) for path, table in tables.items()}


def record():
    matrix, evidence = load_matrix(), json.loads(EVIDENCE.read_text())
    for (engine, version, vendor, kind, family), passed in results.verdicts().items():
        if version == matrix.engines[engine].newest and vendor in matrix.vendors and family in FAMILIES:
            evidence[f"{engine} {version} {vendor} {family}"] = kind if passed else "fails"
    EVIDENCE.write_text(json.dumps(evidence, indent=0, sort_keys=True) + "\n")


def _support(driver, feature):
    gaps = {scope: driver.gaps.get(f"{scope}:{feature}".lstrip(":")) for scope in SCOPES}
    gaps = {scope: gap for scope, gap in gaps.items() if gap}
    states = [_verdict(gap) + SCOPES[scope] for scope, gap in gaps.items()]
    nowhere = all(driver.gap(feature, interface) for interface in ("offline", "chat", "completions"))
    reasons = dict.fromkeys(gap.why for gap in gaps.values())
    return "; ".join(states if nowhere else ["works", *states]), "; ".join(reasons)


def _verdict(gap):
    return "refused" if isinstance(gap, Refused) else "not in the engine"


def _table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |\n" for line in lines)


def _filled(path, name, table):
    begin, end = f"<!-- {name}:begin -->\n", f"<!-- {name}:end -->"
    page, found = re.subn(f"{begin}.*{end}", lambda _: begin + table + end, path.read_text(), flags=re.DOTALL)
    assert found, f"{path} has no place for its table: add the lines {begin.strip()} and {end}"
    return page


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--record", action="store_true")
    if parser.parse_args().record:
        record()
    for path, page in pages().items():
        if page != path.read_text():
            path.write_text(page)
