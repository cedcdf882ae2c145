"""One `vllm serve` command, with its variables."""

import json
from dataclasses import dataclass, field, replace

_ALIASES = {
    "-tp": "--tensor-parallel-size",
    "-dp": "--data-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dcp": "--decode-context-parallel-size",
    "-cc": "--compilation-config",
    "-q": "--quantization",
}


@dataclass(frozen=True)
class Recipe:
    #: The file in the checkout, and the command's place among those of that file.
    source: str
    model: str
    #: The words that follow each flag. Flags are spelt with hyphens, and in full.
    flags: dict[str, tuple[str, ...]]
    environment: dict[str, str] = field(default_factory=dict)

    @classmethod
    def parse(cls, source, words, environment):
        """Reads the words after `vllm serve`."""
        flags, flag = {}, "--model"
        for word in filter(str.strip, words):
            if word.startswith("--") or word in _ALIASES:
                name, has_value, value = word.partition("=")
                flag = _ALIASES.get(name, name.replace("_", "-"))
                flags[flag] = (value,) if has_value else ()
            else:
                flags[flag] = (*flags.get(flag, ()), word)
        return cls(source, " ".join(flags.pop("--model", ())), flags, environment)

    @property
    def words(self) -> list[str]:
        return [word for flag, values in self.flags.items() for word in (flag, *values)]

    def text(self, flag) -> str:
        return " ".join(self.flags.get(flag, ()))

    def count(self, flag, default=1) -> int:
        return int(self.text(flag)) if self.text(flag).isdigit() else default

    def settings(self, flag) -> dict:
        """Returns a flag's JSON object. Other text counts as empty here, and is left for vLLM to refuse."""
        try:
            value = json.loads(self.text(flag))
        except ValueError:
            return {}
        return value if isinstance(value, dict) else {}

    def changed(self, flags):
        """Returns a copy with these values. None removes a flag, and () makes it a switch."""
        merged = self.flags | {flag: _words(value) for flag, value in flags.items()}
        return replace(self, flags={flag: words for flag, words in merged.items() if words is not None})

    def changed_if_given(self, flags):
        return self.changed({flag: value for flag, value in flags.items() if flag in self.flags})


def _words(value):
    if value is None or isinstance(value, tuple):
        return value
    return (json.dumps(value) if isinstance(value, dict) else str(value),)
