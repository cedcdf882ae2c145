"""Measures serving speed on the cpu vendor, in turns with vLLM's own CPU backend and llama.cpp."""

import argparse
import json
import signal
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from _dlpatch_entry import passive_import
from benchmarks.serving import checkpoints, environments, machine, report
from benchmarks.serving.contenders import LEAN, NGRAMS, OURS, PEERS, WORKLOADS, Contender, Running, everyone
from tests.engines.harness.running.network import enter_loopback_namespace

DECODE_STEPS = {"small": 64, "large": 16}
CONTEXTS = (512, 2048, 8192)
# "The capital of France is", for SmolLM2.
PROMPT = [504, 3575, 282, 4649, 314]
_STARTED = time.monotonic()


def say(text: str) -> None:
    print(f"[{time.monotonic() - _STARTED:4.0f} s] {text}", file=sys.stderr, flush=True)


def winners(trials: list[tuple[Running, dict[str, float]]]) -> list[Running]:
    """Returns the settings of one peer that are its best in some workload."""
    best = [max(trials, key=lambda trial: trial[1][workload])[0] for workload in WORKLOADS]
    return [running for running, _ in trials if running in best]


def measure(model: str, contenders: list[Contender], pythons: dict, files: dict, rounds: int) -> dict:
    steps, results = DECODE_STEPS[model], {}
    with ExitStack() as stack:
        field: list[Running] = []
        trials: dict[str, list[tuple[Running, dict[str, float]]]] = {name: [] for name in PEERS}
        for contender in contenders:
            say(f"{model}: starting {contender.label}")
            running = Running(contender, pythons[contender.environment], files[contender.format])
            stack.callback(running.close)
            field.append(running)
            entry = {"name": contender.name, "setting": contender.setting, "version": running.version}
            results[contender.label] = entry | {"answer": running.answer(PROMPT, 4), "rounds": []}
            if contender.name in PEERS and model == "small":
                first, second = running.rates(steps // 3), running.rates(steps // 3)
                rates = results[contender.label]["trial"] = {
                    key: max(first[key], second[key]) for key in first
                }
                trials[contender.name].append((running, rates))
                say(", ".join(f"{key} {rate:.0f}" for key, rate in rates.items()))
                for loser in {each for each, _ in trials[contender.name]} - set(
                    winners(trials[contender.name])
                ):
                    if loser in field:
                        field.remove(loser)
                        loser.close()
        for number in range(rounds):
            say(f"{model}: round {number + 1} of {rounds}")
            for running in field[::-1] if number % 2 else field:
                results[running.contender.label]["rounds"].append(running.rates(steps))
            for running in field if model == "small" else ():
                if running.contender.name in (OURS, NGRAMS):
                    results[running.contender.label].setdefault("repeating", []).append(
                        running.repeating_rate(steps)
                    )
        for running in field:
            results[running.contender.label]["resident"] = running.resident_bytes()
        for running in field:
            if running.contender.name == OURS and model == "small":
                results[OURS]["contexts"] = [running.at_context(length, 32) for length in CONTEXTS]
    return results


def run(options: argparse.Namespace) -> dict:
    # A plain import of dlpatch asks for patches in every child process, and the peers must run without.
    passive_import()
    from dlpatch.vendors.cpu import host, vendor

    threads, folder = host.physical_cores(), options.folder.absolute()
    contenders = [each for each in everyone(threads) if not any(word in each.label for word in options.skip)]
    pythons = {
        name: Path(path).absolute() for name, _, path in (text.partition("=") for text in options.python)
    }
    for name in {each.environment for each in contenders} - set(pythons):
        pythons[name] = environments.ensure(name, folder)
    main_ones = [each for each in contenders if each.name in (OURS, LEAN, *PEERS)]
    fields = {"small": contenders, **({} if options.small_only else {"large": main_ones})}
    say("preparing the models")
    files = {
        model: checkpoints.prepare(model, {each.format for each in field}, folder / "models")
        for model, field in fields.items()
    }
    if not enter_loopback_namespace():
        say("no private network is allowed here: the engines' rendezvous ports are open while they run")

    limits = machine.measure_limits(threads, folder)
    models = {}
    for model, field in fields.items():
        if model == "large":
            field = [each for each in field if models["small"]["contenders"][each.label]["rounds"]]
        rounds = options.rounds if model == "small" else min(options.rounds, 2)
        models[model] = {"contenders": measure(model, field, pythons, files[model], rounds)}
        limits = {
            key: max(limits[key], value) for key, value in machine.measure_limits(threads, folder).items()
        }
    for model, results in models.items():
        results["limit"] = machine.best_rates(files[model]["hf"], limits)
    about = {"processor": machine.processor(), "threads": threads, "isa": vendor.facts()["isa"]}
    return {"machine": about | limits, "models": models}


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench", description=__doc__)
    add = parser.add_argument
    add("--rounds", type=int, default=3, choices=range(1, 100), metavar="N", help="turns of each contender")
    add("--small-only", action="store_true", help="leave out the model of 1B parameters")
    add(
        "--skip", action="append", default=[], metavar="TEXT", help="leave out contenders whose name has TEXT"
    )
    names = ", ".join(environments.NAMES)
    add(
        "--python",
        action="append",
        default=[],
        metavar="NAME=PATH",
        help=f"use this environment for: {names}",
    )
    add("--folder", type=Path, default=environments.ROOT / "build/bench", help="for environments and models")
    add("--publish", action="store_true", help="write the figures and the chart into the docs")
    options = parser.parse_args()
    # Being ended must not leave suspended contenders behind.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if any(word in OURS for word in options.skip):
        parser.error(f"--skip cannot leave out {OURS}: every ratio is to it")
    results = run(options)
    (options.folder / "results.json").write_text(json.dumps(results, indent=1))
    print(report.tables(results))
    if options.publish:
        report.publish(results)


if __name__ == "__main__":
    main()
