"""Patches for what a trainer asks of the engine. `memory/` has the code behind them."""

from dlpatch.engines.lmdeploy.support import SUPPORT
from dlpatch.engines.shared.releases import is_installed

__all__ = ["RELEASES", "require_release"]

#: Older releases have another prefix cache, or no gate for requests.
RELEASES = ">=0.17"


def require_release(what: str) -> None:
    if not is_installed("lmdeploy", RELEASES):
        SUPPORT.refuse(f"{what} before release 0.17", "Upgrade lmdeploy.")
