"""llm-compressor 0.13, the last to store the group of each input."""

from llmcompressor.modifiers.quantization import GPTQModifier

from tests.formats.makers import cases, llmcompressor

CASES = cases("compressed_tensors_actorder")


def quantise(recipe, source, output):
    llmcompressor.quantise(recipe, source, output, GPTQModifier)
