"""A model whose greedy token is Qwen2's least likely one."""

from lmdeploy.pytorch.models.qwen2 import Qwen2ForCausalLM


class Negated(Qwen2ForCausalLM):
    def get_logits(self, hidden_states):
        return -super().get_logits(hidden_states)
