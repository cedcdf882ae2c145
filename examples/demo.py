"""Streams an answer from an unmodified engine: python examples/demo.py ENGINE [QUESTION]."""

import argparse
import os
from collections.abc import Iterator

import dlpatch  # noqa: F401 - every engine imported after this line is patched

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODEL_FILES = (
    "config.json",
    "generation_config.json",
    "merges.txt",
    "model.safetensors",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
)
MAX_TOKENS = 120


def download_model() -> str:
    """Fetches each file by name, because some mirrors cannot list a repository, and returns their folder."""
    from huggingface_hub import hf_hub_download

    return os.path.commonpath([hf_hub_download(MODEL, name) for name in MODEL_FILES])


def from_lmdeploy(model: str, question: str) -> Iterator[str]:
    import lmdeploy

    with lmdeploy.pipeline(model) as pipeline:
        for response in pipeline.stream_infer(
            question, gen_config=lmdeploy.GenerationConfig(max_new_tokens=MAX_TOKENS)
        ):
            yield response.text


def from_vllm(model: str, question: str) -> Iterator[str]:
    import vllm
    from vllm.sampling_params import RequestOutputKind

    engine = vllm.LLM(model).llm_engine
    options = vllm.SamplingParams(temperature=0, max_tokens=MAX_TOKENS, output_kind=RequestOutputKind.DELTA)
    engine.add_request("demo", {"prompt": as_chat(model, question)}, options)
    while engine.has_unfinished_requests():
        for output in engine.step():
            yield output.outputs[0].text


def from_sglang(model: str, question: str) -> Iterator[str]:
    import sglang

    with sglang.Engine(model_path=model) as engine:
        shown = 0
        for chunk in engine.generate(
            as_chat(model, question), {"temperature": 0, "max_new_tokens": MAX_TOKENS}, stream=True
        ):
            yield chunk["text"][shown:]
            shown = len(chunk["text"])


def as_chat(model: str, question: str) -> str:
    from transformers import AutoTokenizer

    messages = [{"role": "user", "content": question}]
    tokenizer = AutoTokenizer.from_pretrained(model)
    return str(tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True))


def main() -> None:
    engines = {"lmdeploy": from_lmdeploy, "vllm": from_vllm, "sglang": from_sglang}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=engines)
    parser.add_argument("question", nargs="?", default="Why is the sky blue?")
    arguments = parser.parse_args()
    # By default the engines look for a public address and send usage statistics.
    local = {"VLLM_HOST_IP": "127.0.0.1", "SGLANG_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"}
    os.environ.update({**local, "VLLM_LOGGING_LEVEL": "WARNING", **os.environ})

    for index, text in enumerate(engines[arguments.engine](download_model(), arguments.question)):
        print(text if index else f"\n> {arguments.question}\n{text}", end="", flush=True)
    print()


if __name__ == "__main__":
    main()
