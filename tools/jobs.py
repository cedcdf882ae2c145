"""Runs the nox sessions of `make test` or `make matrix` from one queue. Each keeps only one core busy."""

import argparse
import shlex
import subprocess
import sys
import tempfile
import time
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass

from tools.rows import load_rows

__all__ = ["MAKERS", "PYTHONS", "Job", "matrix_jobs", "run_jobs", "short_jobs", "slice_job"]

#: The oldest and the newest supported Python.
PYTHONS = ("3.10", "3.13")
#: The modules of tests/formats/makers. Each has a dependency group of the same name.
MAKERS = ("msmodelslim", "llmcompressor", "llmcompressor_0_13", "gptqmodel", "autoawq")


@dataclass(frozen=True)
class Job:
    """A job is one nox session, with the arguments that follow `--`."""

    session: str
    arguments: Sequence[str] = ()

    def __str__(self) -> str:
        return " ".join([self.session, *map(shlex.quote, self.arguments)])

    def command(self) -> list[str]:
        return [sys.executable, "-m", "nox", "--session", self.session, "--", *self.arguments]


@dataclass(frozen=True)
class Result:
    job: Job
    exit_code: int
    seconds: float
    output: str

    def __str__(self) -> str:
        return f"{'FAILED' if self.exit_code else 'passed'}  {_clock(self.seconds)}  {self.job}"


def short_jobs(slice_seed: str = "") -> list[Job]:
    """Returns the jobs of `make test`, the longest first. A seed adds a slice of the long tests."""
    rows = [row for row in load_rows() if row.in_make_test]
    jobs = [Job("unit"), *(Job(f"test({row.name})") for row in rows if not row.short_args)]
    if slice_seed:
        jobs.append(slice_job(slice_seed))
    return [
        *jobs,
        Job("simulator"),
        Job("triton"),
        Job("lint"),
        Job("adapters"),
        *(Job(f"test({row.name})") for row in rows if row.short_args),
    ]


def slice_job(seed: str) -> Job:
    """Returns the job that runs the long tests which the seed chooses, in an environment of `make test`."""
    jobs = [
        Job(f"test({row.name})", ["-m", "long", "--slice", seed]) for row in load_rows() if row.in_make_test
    ]
    jobs.append(Job("long", ["--slice", seed]))
    return jobs[zlib.crc32(seed.encode()) % len(jobs)]


def matrix_jobs(names: Sequence[str] = ()) -> list[Job]:
    """Returns the jobs of the named rows, or else all that `make matrix` runs, the longest first."""
    if names:
        return [Job(f"matrix({name})") for name in names]
    # A row with arguments runs only a part of the suite.
    rows = sorted(load_rows(), key=lambda row: bool(row.pytest_args))
    return [
        *(Job(f"matrix({row.name})") for row in rows),
        Job("long"),
        Job("triton", ["-m", "long"]),
        *(Job(f"makers({tool})") for tool in MAKERS),
        Job("renames"),
        Job("simulator", ["-m", "vendor_library and long"]),
        *(Job(f"patching({version})") for version in PYTHONS),
        Job("ray"),
    ]


def run_jobs(jobs: Sequence[Job], workers: int) -> bool:
    """Runs every job, prints each one's output when it ends and then a summary, and says if all passed."""
    began, results = time.monotonic(), []
    pool = ThreadPoolExecutor(workers)
    try:
        for future in as_completed([pool.submit(_run, job) for job in jobs]):
            results.append(result := future.result())
            print(f"\n===== {result.job} =====\n{result.output}===== {result}\n", end="", flush=True)
    finally:
        pool.shutdown(cancel_futures=True)
    failures = sum(result.exit_code != 0 for result in results)
    print("\n===== Summary =====", *sorted(results, key=lambda result: -result.seconds), sep="\n")
    print(f"{len(results) - failures} of {len(results)} jobs passed in {_clock(time.monotonic() - began)}.")
    return not failures


def _run(job: Job) -> Result:
    print(f"Started {job}\n", end="", flush=True)
    began = time.monotonic()
    # A file, because a process that a job leaves behind would keep a pipe open.
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        code = subprocess.call(job.command(), stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        output.seek(0)
        return Result(job, code, time.monotonic() - began, output.read())


def _clock(seconds: float) -> str:
    return f"{int(seconds) // 60:2}:{int(seconds) % 60:02}"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.jobs", description=__doc__)
    parser.add_argument("--workers", type=int, default=2, help="how many jobs run at once")
    targets = parser.add_subparsers(dest="target", required=True)
    targets.add_parser("test").add_argument("--slice", default="", help="add the long tests that it chooses")
    targets.add_parser("matrix").add_argument("rows", nargs="*", metavar="ROW")
    options = parser.parse_args()
    if options.workers < 1:
        parser.error("The number of workers must be at least 1.")
    if options.target == "test":
        jobs = short_jobs(options.slice)
    else:
        known = [row.name for row in load_rows()]
        if unknown := [name for name in options.rows if name not in known]:
            parser.error(f"There is no row {unknown[0]}. Choose from {', '.join(known)}.")
        jobs = matrix_jobs(options.rows)
    return 0 if run_jobs(jobs, options.workers) else 1


if __name__ == "__main__":
    sys.exit(main())
