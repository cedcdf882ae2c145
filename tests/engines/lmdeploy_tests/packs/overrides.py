"""A user's pack, which adds an architecture to lmdeploy."""

import dlpatch

pack = dlpatch.Pack("acme", engine="lmdeploy")
pack.model("AcmeForCausalLM", f"{__package__}.negated:Negated", reason="It is in no engine.")
pack.model("Qwen2ForCausalLM", f"{__package__}.negated:Negated", reason="To replace one.", enabled=False)
