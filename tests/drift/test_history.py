"""Real releases from the configured index get the right verdicts."""

import json
import re

import pytest

from tests.support.processes import ROOT, dlpatch
from tests.support.workshop import write_files

pytestmark = pytest.mark.network

SCHEDULE_PREFILL = "lmdeploy.pytorch.paging.scheduler:Scheduler._schedule_prefill"


@pytest.mark.parametrize(
    ("seam", "old", "new", "verdict", "code", "words"),
    [
        (
            "sglang.api:gen",
            "0.4.4",
            "0.4.4.post2",
            "signature",
            1,
            "`n` is inserted in the middle; positional callers break",
        ),
        ("sglang.api:gen", "0.4.4", "0.4.4.post1", "ok", 0, ""),
        ("sglang.lang.chat_template:match_chat_minicpm", "0.4.4", "0.4.4.post2", "missing", 1, ""),
        (
            "sglang.srt._custom_ops:use_vllm_custom_allreduce",
            "0.4.4",
            "0.4.4.post2",
            "body",
            1,
            "default='false'",
        ),
        (SCHEDULE_PREFILL, "0.14.0", "0.15.0", "signature", 1, "is new"),
        (SCHEDULE_PREFILL, "0.17.0", "0.18.0", "missing", 1, ""),
    ],
)
def test_verdicts_on_real_upgrades(tmp_path, seam, old, new, verdict, code, words):
    engine = seam.partition(".")[0]
    pack = f"import dlpatch\ndlpatch.Pack('history', engine={engine!r}).watch({seam!r})"
    write_files(tmp_path, {"history.py": pack})
    dlpatch("lock", f"{engine}=={old}", "--pack", "history", cwd=tmp_path)
    done = dlpatch("check", f"{engine}=={new}", "--pack", "history", "--json", cwd=tmp_path, code=code)
    (record,) = json.loads(done.stdout)["seams"]
    assert (record["seam"], record["verdict"]) == (seam, verdict)
    assert words in record["detail"] + (record["diff"] or "")


def test_the_walk_through_in_the_docs(tmp_path):
    (path,) = (ROOT / "docs").rglob("upgrading.md")
    page = path.read_text(encoding="utf-8")
    pack, mended = re.findall(r"(?s)```python\n(.*?)```", page)
    (report,) = re.findall(r"(?s)```console\n\$ .*?\n(.*?)```", page)
    (diff,) = re.findall(r"(?s)```diff\n(.*?)```", page)

    def command(name, version, code=0):
        return dlpatch(name, f"lmdeploy=={version}", "--pack", "step_budget", cwd=tmp_path, code=code)

    write_files(tmp_path, {"step_budget.py": pack})
    command("lock", "0.14.0")
    assert command("check", "0.15.0", code=1).stdout == report
    write_files(tmp_path, {"step_budget.py": pack[: pack.index("@pack")] + mended})
    assert "It would run." in command("check", "0.15.0", code=1).stdout
    command("lock", "0.15.0")
    assert re.sub(r"(?m)^[ +]", "", diff) in (tmp_path / "step_budget.lock").read_text()
    assert "Clean" in command("check", "0.15.0").stdout
