"""MiniCPM's chat templates and the front end's `n` samples. This module must load without sglang."""

import dataclasses
import re
from contextvars import ContextVar

import dlpatch

pack = dlpatch.Pack("backports", engine="sglang")

UNTIL_POST2 = {"versions": ">=0.4.4,<0.4.4.post2", "remove_when": "We are on sglang 0.4.4.post2 or newer."}
TEMPLATES = {"reason": "Every MiniCPM model gets the template of the vision model.", **UNTIL_POST2}
SAMPLES = {"reason": "A program cannot ask for several samples of one step.", **UNTIL_POST2}

# A registry holds the matchers, so a patch on one of them would never be called. `match_minicpm` corrects
# their answer instead, and so depends on what they answer.
pack.watch("sglang.lang.chat_template:match_chat_minicpm", versions=UNTIL_POST2["versions"])
pack.watch("sglang.lang.chat_template:match_openbmb_minicpm", versions=UNTIL_POST2["versions"])

_samples_of_run = ContextVar("samples_of_run", default=1)


@pack.build("sglang.lang.chat_template:chat_template_registry", **TEMPLATES)
def add_minicpmo(templates):
    return {**templates, "minicpmo": dataclasses.replace(templates["minicpmv"], name="minicpmo")}


@pack.wrap("sglang.lang.chat_template:get_chat_template_by_model_path", **TEMPLATES)
def match_minicpm(original, model_path):
    from sglang.lang.chat_template import get_chat_template

    template = original(model_path)
    if template.name != "minicpmv" or "minicpm-v" in model_path.lower():
        return template
    if "minicpm-o" in model_path.lower():
        return get_chat_template("minicpmo")
    return original(re.sub("(?i)minicpm", "", model_path))


# post2 puts `n` in the middle of these signatures. As a keyword it breaks no positional caller.
@pack.wrap("sglang.api:gen", **SAMPLES)
@pack.wrap("sglang.api:gen_int", **SAMPLES)
@pack.wrap("sglang.api:gen_string", **SAMPLES)
def gen_takes_n(original, *args, n=None, **kwargs):
    step = original(*args, **kwargs)
    if n is not None and hasattr(step, "sampling_params"):  # a choice among `choices` is not sampled
        step.sampling_params.n = _checked(n)
    return step


@pack.wrap("sglang.lang.ir:SglFunction.run", **SAMPLES)
@pack.wrap("sglang.lang.ir:SglFunction.run_batch", **SAMPLES)
def run_takes_n(original, self, *args, n=1, **kwargs):
    token = _samples_of_run.set(_checked(n))
    try:
        return original(self, *args, **kwargs)
    finally:
        _samples_of_run.reset(token)


@pack.wrap("sglang.lang.interpreter:run_program", **SAMPLES)
@pack.wrap("sglang.lang.interpreter:run_program_batch", **SAMPLES)
def remember_n(original, *args, **kwargs):
    from sglang.lang.ir import SglSamplingParams

    for argument in (*args, *kwargs.values()):
        if isinstance(argument, SglSamplingParams) and not hasattr(argument, "n"):
            argument.n = _samples_of_run.get()
    return original(*args, **kwargs)


@pack.wrap("sglang.lang.interpreter:StreamExecutor._execute_gen", **SAMPLES)
def draw_n_samples(original, self, expr):
    """The variable gets the list of samples, and the program goes on with the first."""
    n = getattr(expr.sampling_params, "n", None) or getattr(self.default_sampling_para, "n", 1)
    if n == 1:
        return original(self, expr)
    if self.stream or self.num_api_spec_tokens:
        raise ValueError("n > 1 works neither with streaming nor with speculative execution")
    # One request a sample: no backend of 0.4.4 can read an answer with several.
    draws = [
        self.backend.generate(self, self._resolve_sampling_params(expr.sampling_params)) for _ in range(n)
    ]
    first, self.meta_info[expr.name] = draws[0]
    self.text_ += first
    self.variables[expr.name] = [text for text, _ in draws]
    self.variable_event[expr.name].set()


def _checked(n):
    if not isinstance(n, int) or n < 1:
        raise ValueError(f"n must be a positive integer, not {n!r}")
    return n
