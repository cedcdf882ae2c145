"""Times recurrent and sparse layers on the cpu vendor.

Run it on an idle machine, in the environment of an engine: python -m benchmarks.layers --engine vllm
"""

import argparse
import signal

from _dlpatch_entry import passive_import


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.layers", description=__doc__)
    add = parser.add_argument
    add(
        "--engine",
        choices=("vllm", "sglang", "lmdeploy"),
        help="also compare a hybrid model with a dense one",
    )
    add("--no-ops", action="store_true", help="leave out the single ops")
    add("--layers", type=int, default=24, choices=range(4, 65, 4), metavar="N", help="of both models")
    add("--rounds", type=int, default=5, choices=range(1, 100), metavar="N", help="turns of each measurement")
    options = parser.parse_args()
    # Being ended must not leave suspended engines behind.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    passive_import()
    if not options.no_ops:
        from benchmarks.layers import ops

        ops.recurrent_prefill(options.rounds)
        ops.sparse_decode(options.rounds)
    if options.engine:
        from benchmarks.layers import hybrid

        hybrid.compare(options.engine, options.layers, options.rounds)


if __name__ == "__main__":
    main()
