"""Says whether a reply is right for its request: a refusal, or an answer that transformers could give."""

import math
from dataclasses import dataclass, field

import numpy as np

from tests.engines.guarantees.fuzzing.cases import plain
from tests.engines.guarantees.fuzzing.dialect import Changes, Grammar, Invalid, Keeps, Means, Refused
from tests.engines.guarantees.fuzzing.values import CONTEXT, END, VOCABULARY, WORD_IDS
from tests.engines.harness import text
from tests.engines.harness.checks import compare, reference

# A token this far below the best, in units of the temperature, is drawn less than once in 10**8 times.
NEVER_DRAWN = 20
LOWEST_TEMPERATURE = 0.01  # an engine may raise a lower one to this
LARGEST_BIAS = 100  # and may cut a larger one to this
# An engine may keep the last few positions of the context for itself.
CONTEXT_RESERVE = 8


def _are_tokens(tokens):
    return all(0 <= int(token) < VOCABULARY for token in tokens)


# There is no right answer for any other value.
DOMAINS = {
    "max_tokens": lambda value: value >= 0,
    "max_completion_tokens": lambda value: value >= 0,
    "min_tokens": lambda value: value >= 0,
    "temperature": lambda value: 0 <= value < math.inf,
    "top_k": lambda value: value >= -1,
    "top_p": lambda value: 0 <= value <= 1,
    "min_p": lambda value: 0 <= value <= 1,
    "n": lambda value: value >= 1,
    "presence_penalty": math.isfinite,
    "frequency_penalty": math.isfinite,
    "repetition_penalty": lambda value: 0 < value < math.inf,
    "logit_bias": lambda value: _are_tokens(value) and not any(map(math.isnan, value.values())),
    "allowed_token_ids": _are_tokens,
}


@dataclass
class Asked:
    """A request in the judge's terms. A field that is null or absent leaves the engine's default."""

    prompt: object = None  # a text, tokens, or a list of either
    messages: object = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    min_tokens: int = 0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    n: int = 1
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict = field(default_factory=dict)
    allowed_token_ids: list = field(default_factory=list)
    bad_words: list = field(default_factory=list)
    stop: object = ()
    stop_token_ids: list = field(default_factory=list)
    ignore_eos: bool = False
    regex: object = None
    grammar: object = None

    @property
    def limit(self):
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    @property
    def stop_strings(self):
        return [self.stop] if isinstance(self.stop, str) else list(self.stop)

    @property
    def stop_tokens(self):
        return [token for token in [*self.stop_token_ids, END] if 0 <= token < VOCABULARY]


class Judge:
    def __init__(self, server, dialect):
        self.ignore_eos_bars_the_end = dialect.ignore_eos_bars_the_end
        self.refuses_by_finish_reason = server.driver.too_long_is_a_finish_reason
        self.model, self.margin = server.model, compare.margin(server.dtype)
        self.repetition_counts_prompt = server.driver.repetition_counts_prompt

    def check(self, case, reply, without):
        """Raises AssertionError unless the reply is right. `without(name)` asks again without a field."""
        accounts = {name: case.route.fields[name] for name in case.fields()}
        choices = case.route.choices(reply.documents, reply.is_stream) if reply.status == 200 else []
        reasons = {choice.finish_reason for choice in choices}
        if reply.is_refusal or (self.refuses_by_finish_reason and "error" in reasons):
            may_be_refused = not case.is_example or isinstance(accounts[next(iter(case.drawn))], Refused)
            assert may_be_refused, "a request that the engine should answer was refused"
            return
        assert reply.status == 200, "the reply is neither an answer nor a refusal"
        for name, value in case.fields().items():
            assert _may_be_accepted(accounts[name], value), f"`{name}` should have been refused"
        assert choices and not reasons & {None, "error", "abort"}, "an answer is missing or did not finish"
        for name in case.drawn if case.is_example else ():
            if isinstance(accounts[name], Changes):
                assert choices != without(name), f"`{name}` changed nothing"
            elif isinstance(accounts[name], Keeps) and accounts[name].shows:
                assert _shows(reply.documents, accounts[name].shows), f"`{name}` added nothing to the reply"
        if not any(isinstance(accounts[name], Changes) for name in case.fields()):
            self._check_choices(case, accounts, choices)

    def _check_choices(self, case, accounts, choices):
        given = [(accounts[name], value) for name, value in case.fields().items() if value is not None]
        options = [(account.option, value) for account, value in given if isinstance(account, Means)]
        grammars = [value for option, value in options if option in ("regex", "grammar")]
        asked = Asked(**dict(options))
        prompts = self._prompts(asked)
        assert len(choices) == asked.n * len(prompts), f"there are {len(choices)} answers"
        for index, choice in enumerate(choices):
            prompt = prompts[index // asked.n]
            if grammars:
                for grammar in grammars:
                    self._check_grammar(asked, grammar, choice)
            elif prompt:
                self._check_tokens(asked, prompt, choice)

    def _prompts(self, asked):
        """Returns the tokens of each prompt, or None for one that engines may render differently."""
        if asked.prompt is None:
            content = asked.messages[0].get("content")
            is_plain = asked.messages[0]["role"] == "user" and isinstance(content, str) and content.strip()
            return [text.chat_prompt(self.model, asked.messages) if is_plain and _is_text(content) else None]
        is_batch = isinstance(asked.prompt, list) and not isinstance(asked.prompt[0], int)
        return [
            one if isinstance(one, list) else text.encode(self.model, one) if _is_text(one) else None
            for one in (asked.prompt if is_batch else [asked.prompt])
        ]

    def _check_grammar(self, asked, grammar, choice):
        if not isinstance(grammar, Grammar):
            return
        tokens = (choice.tokens or [])[: -1 if choice.finish_reason == "stop" else None]
        answer = (text.decode(self.model, tokens) if choice.text is None else choice.text).strip()
        assert any(one.startswith(answer) for one in grammar.texts), "the answer breaks the grammar"
        if choice.finish_reason == "stop" and not (asked.stop or asked.stop_token_ids):
            assert answer in grammar.texts, "the answer ended before its grammar did"

    def _check_tokens(self, asked, prompt, choice):
        if choice.text and not asked.min_tokens:
            assert not any(stop and stop in choice.text for stop in asked.stop_strings), "it ran past `stop`"
        tokens = choice.tokens
        if tokens is None:
            if _may_leave_the_words(asked):
                return
            tokens = text.encode(self.model, " " + choice.text.lstrip(" ")) if choice.text.strip() else []
            if asked.stop and choice.finish_reason == "stop":
                tokens = tokens[:-1]  # the last may be cut
        ends = set(asked.stop_tokens) - ({END} if asked.ignore_eos else set())
        assert asked.ignore_eos or not ends & set(tokens[:-1]), "it ran past a stop token"
        assert asked.limit is None or len(tokens) <= asked.limit, "the answer is too long"
        rows = reference.logits(self.model, prompt, [*tokens, 0]).astype(np.float64)
        possible = [self._possible(asked, prompt, tokens[:place], row) for place, row in enumerate(rows)]
        for place, token in enumerate(tokens):
            assert possible[place][token], f"token {place} of the answer, {token}, is wrong"
        if choice.finish_reason == "length":
            is_full = len(prompt) + len(tokens) >= CONTEXT - CONTEXT_RESERVE
            assert is_full or asked.limit in (None, len(tokens)), "the answer is too short"
        elif not asked.stop:
            has_ended = ends & set(tokens[-1:]) or possible[-1][list(ends)].any()
            assert has_ended, "the answer stopped without a cause"

    def _possible(self, asked, prompt, earlier, logits):
        """Returns which tokens may come next. Engines differ in when they apply the repetition penalty."""
        counts = np.bincount(earlier, minlength=len(logits))
        penalty = asked.frequency_penalty * counts + asked.presence_penalty * (counts > 0)
        bias = np.zeros_like(logits)
        for token, value in asked.logit_bias.items():
            bias[int(token)] = np.clip(value, -LARGEST_BIAS, LARGEST_BIAS)
        repeated = np.isin(range(len(logits)), [*earlier, *(prompt if self.repetition_counts_prompt else [])])
        factor = np.where(repeated, asked.repetition_penalty, 1.0)
        barred = np.zeros(len(logits), bool)
        if asked.allowed_token_ids:
            barred |= ~np.isin(range(len(logits)), asked.allowed_token_ids)
        for word in filter(_is_text, asked.bad_words):
            for spelling in (word.strip(), " " + word.strip()):
                if len(tokens := text.encode(self.model, spelling)) == 1:
                    barred[tokens] = True
        if len(earlier) < asked.min_tokens:
            barred[asked.stop_tokens] = True
        barred[END] |= bool(asked.ignore_eos and self.ignore_eos_bars_the_end)
        possible = np.zeros_like(barred)
        with np.errstate(all="ignore"):
            for before in (0, bias, -penalty, bias - penalty):
                scores = logits + before
                scores = np.where(scores > 0, scores / factor, scores * factor) + (bias - penalty - before)
                possible |= self._drawable(asked, np.where(barred, -np.inf, scores))
        return possible & ~barred

    def _drawable(self, asked, scores):
        behind = scores.max() - scores - self.margin
        if asked.temperature == 0:
            return behind <= 0
        temperature = max(asked.temperature, LOWEST_TEMPERATURE)
        drawable = behind <= temperature * min(NEVER_DRAWN, -math.log(asked.min_p or 1e-300))
        ordered = np.sort(scores)[::-1]
        num_better = np.searchsorted(-ordered, -(scores + self.margin))
        if asked.top_k > 0:
            drawable &= num_better < min(asked.top_k, len(scores))
        weights = np.exp((ordered - ordered[0]) / temperature)
        mass_before = np.concatenate([[0], np.cumsum(weights / weights.sum())])[num_better]
        return drawable & (mass_before <= asked.top_p + self.margin)


def _may_be_accepted(account, value):
    if isinstance(value, Invalid):
        return False
    if isinstance(account, Refused):
        return value is not account.example and (not value or value in account.harmless)
    if not isinstance(account, Means) or account.option not in DOMAINS or value is None:
        return True
    try:
        return DOMAINS[account.option](plain(value))
    except (TypeError, ValueError, AttributeError):
        return False


def _may_leave_the_words(asked):
    """Says whether the answer may have tokens that cannot be told from its text."""
    favoured = [int(token) for token, bias in asked.logit_bias.items() if bias > 0]
    bars_all_words = asked.min_tokens and set(WORD_IDS) <= set(asked.stop_token_ids)
    others = {*favoured, *asked.allowed_token_ids} - set(WORD_IDS)
    return asked.temperature > 1 or asked.repetition_penalty < 0.01 or bars_all_words or others


def _is_text(string):
    return not any("\ud800" <= character <= "\udfff" for character in string)


def _shows(node, key):
    if isinstance(node, dict):
        return node.get(key) not in (None, [], {}, "") or _shows(list(node.values()), key)
    return isinstance(node, list) and any(_shows(item, key) for item in node)
