"""A user's pack with a new architecture, and an override that is off until it is named."""

import dlpatch

pack = dlpatch.Pack("acme", engine="sglang")
pack.model("AcmeForCausalLM", f"{__package__}.override_model:StubbornLlama", reason="A new architecture.")
pack.model("LlamaForCausalLM", f"{__package__}.override_model:StubbornLlama", reason="Ours.", enabled=False)
