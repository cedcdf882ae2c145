"""Gives each recipe an outcome. The outcomes are kept on disk, each with the output of its processes."""

import json
import re
import time
from functools import cached_property

from tests.engines.harness.protocol import Options
from tests.engines.harness.running.processes import EngineError
from tests.engines.harness.storage import cache_folder, content_key
from tests.engines.harness.target import Target
from tests.engines.vendors.ascend.recipes import scaling, trial
from tests.engines.vendors.ascend.recipes.forks import Launcher
from tests.engines.vendors.ascend.recipes.judging import Wrong
from tests.engines.vendors.ascend.recipes.naming import UNWRITTEN_FORMATS, model_of

RIGHT, NOT_RUN = "right", "not run"
FOLDER = cache_folder() / "recipes" / "outcomes"


class Measure:
    def __init__(self, only="", resume=False):
        self._only, self._resume = re.compile(only), resume

    def outcomes(self, recipes):
        """Yields each recipe's group and outcome, the largest groups first."""
        groups = {}
        for recipe in map(scaling.scaled, recipes):
            groups.setdefault(scaling.group_of(recipe), []).append(recipe)
        for name, members in sorted(groups.items(), key=lambda group: -len(group[1])):
            yield from ((name, outcome) for outcome in self._of_group(name, members))

    def _of_group(self, name, members):
        model = model_of(members[0])
        if not model.architecture or model.format in UNWRITTEN_FORMATS:
            return ["no tiny checkpoint"] * len(members)
        checked = [self._outcome(name, trial.check, recipe) for recipe in members]
        accepted = [recipe for recipe, outcome in zip(members, checked, strict=True) if outcome == RIGHT]
        launched = accepted and self._outcome(name, trial.launch, max(accepted, key=scaling.demands))
        return [launched if outcome == RIGHT else outcome for outcome in checked]

    def _outcome(self, group, step, recipe):
        path = FOLDER / f"{step.__name__}-{content_key(recipe.model, recipe.words, recipe.environment)}"
        if self._only.search(group) and not (self._resume and _read(path) == RIGHT):
            start = time.monotonic()
            try:
                report = f"{RIGHT}: {step(self._launcher, recipe)}"
            except Wrong as error:
                report = f"wrong: {error}"
            except EngineError as error:
                report = str(error)
            FOLDER.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{report}\n\n{recipe}")
            if step is trial.launch or _read(path) != RIGHT:
                seconds = time.monotonic() - start
                print(f"{group} ({seconds:.0f} s, {path.name})\n    {report.splitlines()[0]}", flush=True)
        return _read(path)

    @cached_property
    def _launcher(self):
        target = Target("vllm", "ascend", simulate=True, chip="A3", cann="9")
        variables = target.driver.environment(Options(model="", start_method="fork"))
        variables["DLPATCH_SIMULATOR_OPTIONS"] = f"devices={scaling.MOST_RANKS},memory=64"
        # Ray finds cards by their device files, which the simulator lacks.
        variables["RAY_OVERRIDE_RESOURCES"] = json.dumps({"NPU": scaling.MOST_RANKS})
        return Launcher(target, target.environment(**variables))


def _read(path):
    line = path.read_text().partition("\n")[0] if path.exists() else NOT_RUN
    return RIGHT if line.startswith(f"{RIGHT}:") else line
