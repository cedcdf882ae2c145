"""Turns results into the tables of the docs. Run alone, it rewrites them from the stored run."""

import json
import re
from pathlib import Path
from statistics import median

from benchmarks.serving import chart
from benchmarks.serving.contenders import CACHE_BYTES, LEAN, NGRAMS, OURS, PEERS, VLLM_CPU, WORKLOADS

ROOT = Path(__file__).parents[2]
STORED = Path(__file__).with_name("results.json")
MODELS = {"small": "SmolLM2-135M", "large": "Random Llama, 1B parameters, head size 128"}
HEADINGS = ("Prefill of 512", "Decode, batch 1", "Decode, batch 16")


def _table(heading: list[str], rows: list[list[str]]) -> str:
    lines = [heading, ["---"] * len(heading), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def rates_by_name(contenders: dict) -> dict[str, dict[str, list[float]]]:
    """Returns each round's rate by name and workload. A peer counts with its best setting for each."""
    rates: dict[str, dict[str, list[float]]] = {}
    for entry in contenders.values():
        for workload in WORKLOADS if entry["rounds"] else ():
            own = [each[workload] for each in entry["rounds"]]
            known = rates.setdefault(entry["name"], {})
            known[workload] = max(known.get(workload, own), own, key=median)
    return rates


def _ratios(rates: dict, above: str, below: str, workload: str) -> list[float]:
    return [a / b for a, b in zip(rates[above][workload], rates[below][workload], strict=True)]


def _ratio_row(rates: dict, above: str, below: str) -> list[str]:
    cells = [f"{above} / {below}"]
    for workload in WORKLOADS:
        ratios = _ratios(rates, above, below, workload)
        cells.append(f"**{median(ratios):.2f}** ({min(ratios):.2f} to {max(ratios):.2f})")
    return cells


def _speed(model: str, results: dict) -> list[str]:
    rates, limit = rates_by_name(results["contenders"]), results["limit"]
    rows = [[name, *(f"{median(own[key]):.0f}" for key in WORKLOADS)] for name, own in rates.items()]
    rows.append(["The machine's limit in bf16", *(f"{limit[key]:.0f}" for key in WORKLOADS)])
    peers = [name for name in PEERS if name in rates]
    ratios = [_ratio_row(rates, OURS, name) for name in peers]
    for name in (name for name in rates if name not in (OURS, *PEERS)):
        ratios.append(_ratio_row(rates, name, OURS))
    ratios.append([f"{OURS} / the limit", *(f"{median(rates[OURS][k]) / limit[k]:.2f}" for k in WORKLOADS)])
    return [
        f"### {MODELS[model]}",
        _table(["Tokens a second", *HEADINGS], rows),
        _table(["Ratio: median (range of the rounds)", *HEADINGS], ratios),
        *_drafts(results["contenders"]),
    ]


def _drafts(contenders: dict) -> list[str]:
    if "repeating" not in contenders.get(NGRAMS, {}):
        return []
    ratios = [
        a / b for a, b in zip(contenders[NGRAMS]["repeating"], contenders[OURS]["repeating"], strict=True)
    ]
    return [
        f"On a prompt that repeats itself, n-gram drafts decode **{median(ratios):.2f}** times as fast "
        f"({min(ratios):.2f} to {max(ratios):.2f})."
    ]


def _memory(models: dict) -> list[str]:
    rows = []
    for name in (OURS, LEAN, VLLM_CPU):
        entries = [[e for e in each["contenders"].values() if e["name"] == name] for each in models.values()]
        least = [min((e["resident"] for e in found if "resident" in e), default=0) for found in entries]
        rows += [[name, *(f"{size >> 20}" for size in least)]] if all(least) else []
    contexts = [
        [str(each["context"]), f"{1000 * each['seconds']:.1f}", str(each["growth"] >> 20)]
        for each in models["small"]["contenders"][OURS]["contexts"]
    ]
    return [
        "### Memory and context",
        _table([f"Resident MiB, with a cache of {CACHE_BYTES >> 20} MiB", *map(MODELS.get, models)], rows),
        _table(
            ["Context of SmolLM2, in tokens", "ms a decoded token", "Peak MiB added by its prefill"], contexts
        ),
    ]


def _settings(contenders: dict) -> list[str]:
    expected = contenders[OURS]["answer"]
    rows = [
        [
            label,
            *(f"{entry['trial'][key]:.0f}" for key in WORKLOADS),
            "yes" if entry["answer"] == expected else "no",
        ]
        for label, entry in contenders.items()
        if "trial" in entry
    ]
    heading = ["Tokens a second in a short trial", *HEADINGS, "Same greedy tokens as ours"]
    return ["### The peers' settings", _table(heading, rows)] if rows else []


def tables(results: dict) -> str:
    about, models = results["machine"], results["models"]
    versions = dict.fromkeys(entry["version"] for entry in models["small"]["contenders"].values())
    parts = [
        f"{about['processor']}, {about['threads']} cores, kernels on `{about['isa']}`. Its limits: "
        f"{about['flops'] / 1e9:.0f} GFLOP/s and {about['bytes'] / 1e9:.0f} GB/s. "
        f"Versions: {', '.join(versions)}."
    ]
    for model, each in models.items():
        parts += _speed(model, each)
    return "\n\n".join(parts + _memory(models) + _settings(models["small"]["contenders"]))


def headline(results: dict) -> str:
    rates, about = rates_by_name(results["models"]["small"]["contenders"]), results["machine"]
    rows = [
        [name, *(f"{median(_ratios(rates, OURS, name, workload)):.2f}x" for workload in WORKLOADS)]
        for name in PEERS
        if name in rates
    ]
    return _table([f"{OURS} against ({MODELS['small']}, {about['threads']} cores)", *HEADINGS], rows)


def documents(results: dict) -> dict[Path, str]:
    """Returns the text of each file that shows the results."""

    def filled(path: Path, text: str) -> str:
        marked = re.compile(r"(<!-- speed:begin -->).*(<!-- speed:end -->)", re.DOTALL)
        return marked.sub(lambda found: f"{found[1]}\n{text}\n{found[2]}", path.read_text())

    page, readme = ROOT / "docs/reference/performance.md", ROOT / "README.md"
    rates = rates_by_name(results["models"]["small"]["contenders"])
    panels = {
        heading: {name: own[workload] for name, own in rates.items()}
        for heading, workload in zip(HEADINGS, WORKLOADS, strict=True)
    }
    return {
        page: filled(page, tables(results)),
        readme: filled(readme, headline(results)),
        page.with_suffix(".svg"): chart.bars(f"{MODELS['small']}, tokens a second", panels, muted=PEERS),
    }


def publish(results: dict) -> None:
    STORED.write_text(json.dumps(results, indent=1) + "\n")
    for path, text in documents(results).items():
        path.write_text(text)


if __name__ == "__main__":
    publish(json.loads(STORED.read_text()))
