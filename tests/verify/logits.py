"""Runs verify's reference for `tests/engines/guarantees/test_verify.py`, which has transformers."""

from pathlib import Path

from dlpatch.verify.model.checkpoint import Checkpoint
from dlpatch.verify.reference.process import hide_device_libraries
from tests.engines.harness.running.processes import answer_calls


class Logits:
    def of(self, folder, prompts):
        """Returns the last logits of each prompt with the checkpoint's rounding, and what was left out."""
        import torch

        from dlpatch.verify.reference.loading import load

        loaded = load(Checkpoint(Path(folder)), torch.float32, {}, False)
        loaded.rounding.is_on = True
        with torch.inference_mode():
            logits = loaded.model(torch.tensor(prompts), use_cache=False).logits[:, -1]
        return logits.numpy(), loaded.unrounded


if __name__ == "__main__":
    import sys

    hide_device_libraries()
    answer_calls(sys.argv[-1], Logits())
