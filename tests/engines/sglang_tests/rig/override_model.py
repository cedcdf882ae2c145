from sglang.srt.models.llama import LlamaForCausalLM


class StubbornLlama(LlamaForCausalLM):
    """Always answers with token 42."""

    def forward(self, *arguments, **options):
        output = super().forward(*arguments, **options)
        output.next_token_logits[:, 42] += 1000
        return output
