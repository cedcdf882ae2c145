"""Measures the share of vllm-ascend's launch recipes that dlpatch serves rightly on simulated Ascend."""

import argparse
import os
import re
import signal
import sys
from collections import Counter
from pathlib import Path
from unittest import mock

from _dlpatch_entry import passive_import
from tests.engines.harness.running.network import enter_loopback_namespace
from tests.engines.vendors.ascend.recipes.reading import read_recipes

LEAST_SHARE = 0.85


def main() -> int:
    parser = argparse.ArgumentParser(prog="make recipes", description=__doc__)
    parser.add_argument("checkout", type=Path, help="a checkout of vllm-ascend")
    parser.add_argument(
        "--only",
        default="",
        type=re.compile,
        metavar="REGEX",
        help="run only these groups",
    )
    parser.add_argument("--resume", action="store_true", help="keep what earlier runs found right")
    options = parser.parse_args()
    try:
        recipes = read_recipes(options.checkout)
    except FileNotFoundError as error:
        parser.error(str(error))
    if not enter_loopback_namespace():
        parser.error("Mooncake listens on every interface, and no network namespace can be made here.")
    # Being ended must still stop the servers.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    passive_import()
    # This process writes checkpoints with torch, which would load torch_npu without its simulator.
    with mock.patch.dict(os.environ, TORCH_DEVICE_BACKEND_AUTOLOAD="0"):
        from tests.engines.vendors.ascend.recipes.measure import FOLDER, RIGHT, Measure
        from tests.engines.vendors.ascend.recipes.scaling import distinct

    results = Counter(Measure(options.only, options.resume).outcomes(distinct(recipes)))
    print(f"\nThe recipes that are not served. {FOLDER} has the output of each run.")
    for (group, outcome), count in results.most_common():
        if outcome != RIGHT:
            print(f"{count:4} {group}: {outcome[:160]}")
    right = Counter({group: count for (group, outcome), count in results.items() if outcome == RIGHT})
    share = right.total() / results.total()
    print(f"Served rightly: {right.total()} of {results.total()} ({share:.1%}), in {len(right)} groups.")
    return int(share < LEAST_SHARE)


sys.exit(main())
