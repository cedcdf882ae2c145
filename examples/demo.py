"""Streams an answer from an unmodified engine: python examples/demo.py ENGINE [QUESTION]."""

import argparse
import os
from collections.abc import Iterator

import dlpatch  # noqa: F401 - every engine imported after this line is patched

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_TOKENS = 120


def from_lmdeploy(question: str) -> Iterator[str]:
    import lmdeploy

    with lmdeploy.pipeline(MODEL) as pipeline:
        for response in pipeline.stream_infer(
            question, gen_config=lmdeploy.GenerationConfig(max_new_tokens=MAX_TOKENS)
        ):
            yield response.text


def from_vllm(question: str) -> Iterator[str]:
    import vllm
    from vllm.sampling_params import RequestOutputKind

    engine = vllm.LLM(MODEL).llm_engine
    options = vllm.SamplingParams(temperature=0, max_tokens=MAX_TOKENS, output_kind=RequestOutputKind.DELTA)
    engine.add_request("demo", {"prompt": as_chat(question)}, options)
    while engine.has_unfinished_requests():
        for output in engine.step():
            yield output.outputs[0].text


def from_sglang(question: str) -> Iterator[str]:
    import sglang

    with sglang.Engine(model_path=MODEL) as engine:
        shown = 0
        for chunk in engine.generate(
            as_chat(question), {"temperature": 0, "max_new_tokens": MAX_TOKENS}, stream=True
        ):
            yield chunk["text"][shown:]
            shown = len(chunk["text"])


def as_chat(question: str) -> str:
    from transformers import AutoTokenizer

    messages = [{"role": "user", "content": question}]
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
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

    for index, text in enumerate(engines[arguments.engine](arguments.question)):
        print(text if index else f"\n> {arguments.question}\n{text}", end="", flush=True)
    print()


if __name__ == "__main__":
    main()
