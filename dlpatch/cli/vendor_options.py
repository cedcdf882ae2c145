"""Handles `--vendor`, `--simulate`, `--chip` and `--cann`, which `run` and `verify` share."""

from __future__ import annotations

import argparse
import os

from dlpatch import env
from dlpatch.errors import VendorError
from dlpatch.runtime.activation import runtime
from dlpatch.runtime.children import state
from dlpatch.vendors import registry as vendors

__all__ = ["add_vendor_arguments", "child_environment"]


def add_vendor_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--vendor",
        metavar="V",
        help=f"{', '.join(vendors.BUILT_IN)}, an installed vendor, or none to leave the device to the engine "
        "(default: DLPATCH_VENDOR, else detected)",
    )
    parser.add_argument("--simulate", action="store_true", help="use the vendor's simulator, not a device")
    parser.add_argument("--chip", help="the chip to simulate (default: the vendor's first)")
    parser.add_argument("--cann", metavar="VERSION", help="the version of CANN to simulate")


def child_environment(options: argparse.Namespace) -> dict[str, str]:
    """Returns the whole environment of a new process that is patched as the options say.

    It also makes that vendor this process's own. Raises `DlpatchError`.
    """
    process = runtime.process
    for name in ("chip", "cann"):
        if getattr(options, name) and not options.simulate:
            raise VendorError(f"--{name} chooses what to simulate, so add --simulate.")
    if options.vendor and options.vendor.strip():
        choice = vendors.choose(options.vendor)
        os.environ[env.VENDOR.name] = choice.name
        process.set_choice(choice)
    simulator = _simulator_variables(options.chip, options.cann) if options.simulate else {}
    process.choice()
    runtime.load_requested_packs()
    process.state.simulator_variables = list(simulator) or process.state.simulator_variables
    environment = {**os.environ, **simulator}
    state.export(process.state_for_children(), environment)
    return environment


def _simulator_variables(chip: str | None, toolkit: str | None) -> dict[str, str]:
    choice = runtime.process.choice()
    vendor = choice.vendor
    if vendor is None or not vendor.simulated_chips or not choice.named:
        with_simulator = ", ".join(name for name in vendors.names() if vendors.load(name).simulated_chips)
        problem = (
            f"The vendor {choice.name} has no simulator" if choice.named else "--simulate needs --vendor"
        )
        raise VendorError(f"{problem}. Choose from {with_simulator}.")
    chips = {name.lower(): name for name in vendor.simulated_chips}
    wanted = (chip or vendor.simulated_chips[0]).strip().lower()
    if wanted not in chips:
        raise VendorError(f"{vendor.name} cannot simulate {chip!r}. Choose from {', '.join(chips.values())}.")
    version = vendor.simulate_toolkit(toolkit) if toolkit else {}
    return {**vendor.simulate(chips[wanted]), **version}
