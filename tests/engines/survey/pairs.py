"""Runs one architecture in one engine, and says how that ended."""

import json
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from importlib.metadata import version

from dlpatch.kernels.fallbacks import GRAPH
from tests.engines.harness import media
from tests.engines.harness.checks import compare, questions
from tests.engines.harness.checks.situations import TEXT_ONLY
from tests.engines.harness.protocol import Options, Request, Sampling
from tests.engines.harness.running.processes import EngineError
from tests.engines.harness.storage import cache_folder
from tests.engines.harness.text import random_prompt
from tests.engines.survey import outcomes, unloadable
from tests.engines.survey.models import FOLDER, has_processor, has_towers, tiny_checkpoint
from tests.engines.survey.outcomes import Outcome
from tests.engines.survey.registries import shared_architectures

LOG = cache_folder() / "survey.jsonl"
# The long prompt takes two chunks. Of the decode steps, one warms a graph up, one captures it, and the rest
# replay it.
PROMPTS = [random_prompt(9, "survey"), random_prompt(150, "survey")]
SAMPLING = Sampling(max_tokens=8, logprobs=5)
SIZES = {"chunk_tokens": 128, "cache_tokens": 1024, "max_length": 256, "max_batch": 2}
ANSWER_SECONDS = 90
# These pairs would look for a kind of tokenizer that the survey's checkpoints do not have.
_OWN_TOKENIZERS = ["DeepseekV4ForCausalLM", "ErgoForCausalLM", "InklingForCausalLM"]
_OWN_TOKENIZERS += [f"{name}ForConditionalGeneration" for name in ("Inkling", "Inkling2", "Qwen4Moe")]
TOKENIZERS = {("vllm", name): {"tokenizer_mode": "hf"} for name in _OWN_TOKENIZERS}
# A video of these would not fit into one step.
_NO_VIDEO = {"limit_mm_per_prompt": {"video": 0}}
WITH_TOWER = {("vllm", f"{name}ForConditionalGeneration"): _NO_VIDEO for name in ("Gemma4", "Gemma4Unified")}
IN_PROCESS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}


def survey(target, architecture) -> Outcome:
    """Runs the pair, and adds its outcome to the log that `python -m tools.survey --record` reads."""
    outcome = run(target, architecture)
    result = {"engine": target.engine, "version": version(target.engine), "vendor": target.vendor}
    result |= {"architecture": architecture, "outcome": outcome.kind, "detail": outcome.detail}
    kept = FOLDER / "output" / target.engine / f"{architecture}.txt"
    kept.parent.mkdir(parents=True, exist_ok=True)
    kept.write_text(outcome.output)
    with LOG.open("a") as log:
        log.write(json.dumps(result) + "\n")
    return outcome


def judge(checkpoint, completions) -> Outcome:
    """Compares an engine's answers to `PROMPTS` with transformers'."""
    try:
        expected = [checkpoint.logprobs(p, c.tokens) for p, c in zip(PROMPTS, completions, strict=True)]
    except EngineError as error:
        return _failure(outcomes.NO_CHECKPOINT, error)
    pairs = list(zip(expected, completions, strict=True))
    errors = [compare.logprob_errors(rows, completion) for rows, completion in pairs]
    try:
        for (rows, completion), logprob_errors in zip(pairs, errors, strict=True):
            assert len(completion.tokens) == SAMPLING.max_tokens, f"The answer ended early: {completion}"
            compare.assert_best(checkpoint.folder, compare.shortfall(rows, completion.tokens), "float32")
            compare.assert_close(checkpoint.folder, logprob_errors, "float32")
    except AssertionError as error:
        short, long = (max(map(abs, each)) for each in errors)
        detail = f"Logprobs are off by {short:.2g} after the short prompt, and {long:.2g} after the long one."
        return Outcome(outcomes.WRONG, detail, str(error))
    return Outcome(outcomes.RIGHT)


def run(target, architecture, environment=(), arguments=(), **changes) -> Outcome:
    """Runs the pair with these variables and engine arguments, and with these changes to the config."""
    build = partial(
        tiny_checkpoint, architecture, shared_architectures(target.engine)[architecture], **changes
    )
    try:
        return _run_checkpoint(target, architecture, build(), environment, arguments)
    except EngineError as error:
        # transformers may lack a library for a tower. A refusal needs only the config.
        with suppress(EngineError):
            outcome = _run_checkpoint(target, architecture, build(has_weights=False), environment, arguments)
            if outcome.kind == outcomes.REFUSED:
                return outcome
        return _failure(outcomes.NO_CHECKPOINT, error)


def _run_checkpoint(target, architecture, checkpoint, environment, given):
    def answer(arguments, question=None):
        arguments = TOKENIZERS.get((target.engine, architecture), {}) | arguments | dict(given)
        options = Options(
            checkpoint.folder, "float32", environment=dict(environment), engine_arguments=arguments, **SIZES
        )
        return _answer(target, architecture, checkpoint, options, question)

    is_text_only = has_towers(checkpoint.config)
    if has_processor(checkpoint.config):
        folder = questions.in_layout_of(target.engine, checkpoint.folder)
        checkpoint = replace(checkpoint, folder=folder)
        question = media.Question(media.image(folder, 3, 5, seed=1), media.words(folder, 9, "survey"))
        arguments = questions.tower_driver(target.engine).ARGUMENTS
        outcome = answer(arguments | WITH_TOWER.get((target.engine, architecture), {}), question)
        is_text_only = (outcome.kind, outcome.detail) == (outcomes.REFUSED, "vision tower")
    if is_text_only or not has_towers(checkpoint.config):
        outcome = answer(TEXT_ONLY[target.engine] if is_text_only else {})
    if outcome.kind == outcomes.RIGHT:
        outcome = replace(
            outcome, detail=", ".join(filter(None, ["text only" * is_text_only, outcome.detail]))
        )
    return replace(outcome, output=f"The checkpoint is {checkpoint.folder}\n{outcome.output}")


def _answer(target, architecture, checkpoint, options, question):
    with ExitStack() as stack:
        try:
            engine = stack.enter_context(
                target.offline(replace(options, environment=IN_PROCESS | options.environment))
            )
        except EngineError as error:
            needed = outcomes.needs(checkpoint.config, checkpoint.tensor_names)
            known = unloadable.explain(target.engine, architecture, str(error))
            return (
                replace(known, output=str(error)) if known else outcomes.of_failed_start(needed, str(error))
            )
        try:
            answers = engine.generate([Request(prompt, SAMPLING) for prompt in PROMPTS], ANSWER_SECONDS)
            assert all(answer.tokens for (answer,) in answers), "An answer has no tokens."
            if question:
                ask = questions.tower_driver(target.engine).ask
                about_image = engine.run(ask, checkpoint.folder, [question], questions.SAMPLING)
        except (EngineError, AssertionError) as error:
            return _failure(outcomes.CRASHED, error)
        finally:
            fallbacks = engine.observed.fallbacks()
            # An orderly stop takes longer than all the rest, and other tests cover it.
            engine.child.process.kill()
    outcome = judge(checkpoint, [answer for (answer,) in answers])
    if outcome.kind == outcomes.RIGHT and question:
        outcome = _judge_image(checkpoint, question, about_image)
    if outcome.kind == outcomes.RIGHT and GRAPH in fallbacks:
        outcome = replace(outcome, detail="no graphs")
    return replace(outcome, output=f"{outcome.output}\nFallbacks: {fallbacks}")


def _judge_image(checkpoint, question, completions):
    try:
        questions.assert_right(checkpoint.folder, [question], completions, "float32")
    except EngineError as error:
        return _failure(outcomes.NO_CHECKPOINT, error)
    except AssertionError as error:
        return Outcome(outcomes.WRONG, f"With an image, {error}".splitlines()[0], str(error))
    return Outcome(outcomes.RIGHT)


def _failure(kind, error):
    return Outcome(kind, outcomes.root_error(str(error)), str(error))
