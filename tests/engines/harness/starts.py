"""The offline starts that tests share. The fixture `engine` gives the engine of a test's `start`."""

from typing import NamedTuple

import pytest

from dlpatch.engines.shared.features import DENSE, LATENT, MIXTURES


class Start(NamedTuple):
    family: str
    dtype: str | None = None  # None: the most exact that the device has
    eager: bool = False

    def __str__(self):
        return "-".join(filter(None, [self.family, self.dtype, "eager" if self.eager else None]))


MAIN = Start("llama")
EAGER = Start("llama", eager=True)
SMOLLM2 = Start("smollm2")
LATENT_MIXTURE = Start("deepseek_v3")
TINY = [Start(family) for family in [*DENSE, *MIXTURES, *LATENT]]
ROUNDED = [
    Start("llama", "bfloat16"),
    Start("llama", "float16"),
    Start("qwen3_moe", "bfloat16"),
    Start("deepseek_v3", "bfloat16"),
]
ALL = [*TINY, EAGER, SMOLLM2, *ROUNDED]
SMOKE = {MAIN: pytest.mark.smoke, Start("qwen3_moe"): pytest.mark.smoke_moe}


def on(starts, short=(MAIN,), smoke=False):
    """Runs a test on each start. Those that are not `short` are left to `make matrix`."""

    def marks(start):
        chosen = [] if start in short else [pytest.mark.long]
        if smoke and start in SMOKE:
            chosen.append(SMOKE[start])
        return chosen

    return pytest.mark.parametrize("start", [pytest.param(s, marks=marks(s), id=str(s)) for s in starts])
