"""Makes Llama's MLP multiply by the weight of its last layer, as some of SGLang's models do."""

import dlpatch

pack = dlpatch.Pack("bypassing", engine="sglang")


@pack.wrap("sglang.srt.models.llama:LlamaMLP.forward", reason="The test needs such a model.")
def own_product(original, self, x, *args, **kwargs):
    return self.act_fn(self.gate_up_proj(x)[0]) @ self.down_proj.weight.T
