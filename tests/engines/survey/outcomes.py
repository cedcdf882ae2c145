"""How a pair of engine and architecture can end, and which ends are allowed."""

import re
from dataclasses import dataclass

RIGHT = "right"
REFUSED = "refused"
OTHER_LAYOUT = "other layout"
ALLOWED = (RIGHT, REFUSED, OTHER_LAYOUT)

WRONG = "wrong"
CRASHED = "crashed"
WRONGLY_REFUSED = "wrongly refused"
NO_CHECKPOINT = "no checkpoint"


@dataclass(frozen=True)
class Outcome:
    kind: str
    detail: str = ""  # one line: the cause, the error or the size of the difference
    output: str = ""  # all that explains a failure


@dataclass(frozen=True)
class Cause:
    """A cause for which a model may be refused. Each field is a regular expression."""

    in_refusal: str
    in_tensors: str  # in the name of one of the decoder's tensors
    in_config: str  # in `name=value` of one of the config's fields


_NEVER = "(?!)"
CAUSES = {
    "sparse attention": Cause(r"sparse (attention|index)|indexer|NSAIndex", r"index|compressor", _NEVER),
    "vision tower": Cause(
        r"vision|multimodal|images|cross.attention", _NEVER, r"^(vision|vq|audio)_config=\{"
    ),
}
# These errors quote a tensor's name, which may look like a cause.
UNFILLED, UNUSED, MISFIT = "has no values for", "does not use", "has no place for"
_POINTS_TO_THE_LOG = "engine core|scheduler|died|internal error|check the logs"
_TOWER_TENSOR = r"vision|visual|audio|vqmodel|projector|connector"


def needs(config: dict, tensor_names) -> list[str]:
    """Returns the causes that a checkpoint really has."""
    names = [name for name in tensor_names if not re.search(_TOWER_TENSOR, name)]
    fields = list(_fields(config))
    return [
        title
        for title, cause in CAUSES.items()
        if any(re.search(cause.in_tensors, name) for name in names)
        or any(re.search(cause.in_config, field) for field in fields)
    ]


def of_failed_start(needed, output) -> Outcome:
    """Judges a start that failed. A refusal must name a cause that the model has: one of `needed`."""
    error = root_error(output)
    refusal = re.search(r"UnsupportedError: (.+)", error)
    if not refusal:
        return Outcome(CRASHED, error, output)
    if re.search(f"{UNFILLED}|{UNUSED}|{MISFIT}", refusal[1]):
        return Outcome(WRONGLY_REFUSED, refusal[1], output)
    for title in needed:
        if re.search(CAUSES[title].in_refusal, refusal[1], re.IGNORECASE):
            return Outcome(REFUSED, title)
    return Outcome(WRONGLY_REFUSED, refusal[1], output)


def root_error(output) -> str:
    """Returns the error that began a failure, from the text of an `EngineError`."""
    raised, _, printed = re.sub(r"\x1b\[[\d;]*m", "", output).partition("--- the end of its output ---")
    errors = _errors(raised)
    if not errors or re.search(_POINTS_TO_THE_LOG, errors[-1], re.IGNORECASE):
        errors = _errors(printed) or errors
    refusals = [error for error in errors if "UnsupportedError: " in error]
    return (refusals or errors or raised.splitlines()[:1])[-1].strip()


def _errors(text):
    """Returns the last line of each traceback. An error without a message gets the name of its function."""
    errors, function = [], ""
    for line in text.splitlines():
        if frame := re.search(r'File ".*/(.+)", line \d+, in (.+)', line):
            function = f"{frame[2]} of {frame[1]}"
        elif error := re.search(r"(?:^|ERROR.* - |\] )((?:[\w.]+\.)?\w*(?:Error|Exception))(: .+)?:?$", line):
            errors.append(error[1] + (error[2] or f" in {function}"))
        elif error := re.match(r"  Value error, (.+) \[type=", line):  # pydantic's
            errors.append(f"ValueError: {error[1]}")
    return errors


def _fields(config):
    for name, value in config.items():
        yield f"{name}={value}"
        if isinstance(value, dict):
            yield from _fields(value)
