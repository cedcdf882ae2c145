"""Reads the user's package index settings from pip's and uv's variables and files.

noxfile.py imports this module before anything is installed, so it must not import an HTTP library.
"""

import configparser
import contextlib
import math
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from dlpatch.base.cache_dir import home_folder
from dlpatch.base.toml import read_toml
from dlpatch.errors import SourceError

__all__ = ["PYPI", "IndexSettings", "read_settings"]

PYPI = "https://pypi.org/simple"

# pip's option, and uv's variables for it, strongest first.
_UV_VARIABLES = {
    "index-url": ("UV_DEFAULT_INDEX", "UV_INDEX_URL"),
    "extra-index-url": ("UV_INDEX", "UV_EXTRA_INDEX_URL"),
    "find-links": ("UV_FIND_LINKS",),
    "trusted-host": ("UV_INSECURE_HOST",),
    "constraint": ("UV_CONSTRAINT",),
    "timeout": ("UV_HTTP_TIMEOUT",),
    "cert": ("SSL_CERT_FILE",),
    "proxy": ("ALL_PROXY",),
}
_LISTS = ("extra-index-url", "find-links", "trusted-host", "constraint")


@dataclass(frozen=True)
class IndexSettings:
    """Holds the options under pip's names. Variables override files, and pip's settings override uv's."""

    options: dict[str, str]

    def values(self, option: str) -> list[str]:
        return self.options.get(option, "").split()

    @property
    def no_index(self) -> bool:
        return self.options.get("no-index", "").lower() in ("1", "true", "yes", "on")

    @property
    def indexes(self) -> list[str]:
        return [] if self.no_index else [self.options.get("index-url", PYPI), *self.values("extra-index-url")]

    def pip_environment(self) -> dict[str, str]:
        """Returns the variables that give pip these settings, including those that came from uv."""
        shared = ("index-url", "extra-index-url", "find-links", "trusted-host", "no-index")
        return {
            "PIP_" + option.upper().replace("-", "_"): " ".join(self.values(option))
            for option in shared
            if option in self.options
        }

    def uv_environment(self) -> dict[str, str]:
        """Returns the variables that give uv the settings of pip, which it does not read itself."""
        pip = _pip_files() | _pip_variables()
        environment = {
            variables[-1]: " ".join(self.values(option))
            for option, variables in _UV_VARIABLES.items()
            if option in pip and option != "proxy"
        }
        if "timeout" in pip:  # uv takes only whole seconds.
            with contextlib.suppress(ValueError, OverflowError):
                environment["UV_HTTP_TIMEOUT"] = str(math.ceil(float(pip["timeout"])))
        if "cert" in pip and os.path.isdir(environment["SSL_CERT_FILE"]):
            environment["SSL_CERT_DIR"] = environment.pop("SSL_CERT_FILE")
        if "find-links" in pip:
            environment["UV_FIND_LINKS"] = ",".join(
                url.replace(",", "%2C") if "://" in url else url for url in self.values("find-links")
            )
        if "index-url" in pip:
            environment["UV_DEFAULT_INDEX"] = environment.pop("UV_INDEX_URL")
        if "proxy" in pip:
            environment |= dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY"), pip["proxy"])
        if "extra-index-url" in pip:
            # pip takes the best release of all its indexes; uv would stop at the first that knows the name.
            environment["UV_INDEX_STRATEGY"] = os.environ.get("UV_INDEX_STRATEGY", "unsafe-best-match")
        return environment


def read_settings() -> IndexSettings:
    """Reads the settings of pip and uv, and merges them. Raises SourceError if a file is damaged."""
    pip = _pip_files() | _pip_variables()
    uv = _uv_files() | _uv_variables()
    options = uv | pip
    if "index-url" not in _pip_variables() and "index-url" in _uv_variables():
        options["index-url"] = uv["index-url"]
    for option in _LISTS:
        if option in options:
            options[option] = " ".join(dict.fromkeys(f"{pip.get(option, '')} {uv.get(option, '')}".split()))
    return IndexSettings(options)


def _pip_variables() -> dict[str, str]:
    return {
        _option(name.removeprefix("PIP_")): value.strip()
        for name, value in os.environ.items()
        if name.startswith("PIP_") and value.strip()
    }


def _uv_variables() -> dict[str, str]:
    options = {}
    for option, variables in _UV_VARIABLES.items():
        values = [value for name in variables if (value := os.environ.get(name, "").strip())]
        if values and option != "proxy":
            text = " ".join(values if option in _LISTS else values[:1])
            # uv separates only find-links with commas. Elsewhere, a comma may be part of a password.
            entries = (text.replace(",", " ") if option == "find-links" else text).split()
            options[option] = " ".join(_without_index_name(entry) for entry in entries)
    return options


def _without_index_name(entry: str) -> str:
    name, equals, url = entry.partition("=")
    return _with_named_login(name, url) if equals and re.fullmatch(r"[\w.-]+", name) else entry


def _with_named_login(index_name: str, url: str) -> str:
    """Adds the login that uv's variables hold for the index of this name."""
    prefix = "UV_INDEX_" + re.sub(r"[^A-Z0-9]", "_", index_name.upper())
    login = [quote(os.environ.get(f"{prefix}_{part}", ""), safe="") for part in ("USERNAME", "PASSWORD")]
    has_none = "@" not in url.partition("://")[2].partition("/")[0]
    return url.replace("://", f"://{':'.join(login)}@", 1) if any(login) and has_none else url


def _option(name: str) -> str:
    option = name.lower().replace("_", "-")
    return "timeout" if option == "default-timeout" else option


def _config_folders() -> Iterator[Path]:
    """Yields the folders that may hold configuration files. A later one overrides an earlier one."""
    yield from map(Path, (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(os.pathsep))
    yield Path("/etc")
    yield Path(os.environ.get("XDG_CONFIG_HOME") or home_folder() / ".config")


def _pip_files() -> dict[str, str]:
    named = os.environ.get("PIP_CONFIG_FILE", "")
    if named == os.devnull:
        return {}
    *system, etc, user = _config_folders()
    files = [*(folder / "pip/pip.conf" for folder in system), etc / "pip.conf"]
    if not os.path.isfile(named):
        files += [home_folder() / ".pip/pip.conf", user / "pip/pip.conf"]
    parser = configparser.RawConfigParser()
    for file in [*files, Path(sys.prefix, "pip.conf"), Path(named)]:
        try:
            parser.read(file, encoding="utf-8-sig")
        except (configparser.Error, UnicodeError) as error:
            raise SourceError(
                f"Cannot read pip's configuration {file} ({_describe_fault(error)}). Correct that file."
            ) from None
    sections = [parser[name] for name in ("global", "install") if parser.has_section(name)]
    return {_option(key): value for section in sections for key, value in section.items() if value}


def _describe_fault(error: Exception) -> str:
    """Says what is wrong with a pip.conf. The error's own text quotes the line, which may hold a login."""
    if isinstance(error, configparser.MissingSectionHeaderError):
        return f"line {error.lineno} comes before any section such as [global]"
    if isinstance(error, configparser.ParsingError):
        return f"line {error.errors[0][0]} is not `name = value`"
    if isinstance(error, (configparser.DuplicateOptionError, configparser.DuplicateSectionError)):
        return f"line {error.lineno} repeats a name"
    return "it is not UTF-8"


def _uv_files() -> dict[str, str]:
    if os.environ.get("UV_NO_CONFIG"):
        return {}
    files = [folder / "uv/uv.toml" for folder in _config_folders()]
    folders = (Path.cwd(), *Path.cwd().parents)
    project = (folder / name for folder in folders for name in ("uv.toml", "pyproject.toml"))
    files += next(([path] for path in project if _uv_table(path)), [])
    if named := os.environ.get("UV_CONFIG_FILE"):
        files = [Path(named)]
    options: dict[str, str] = {}
    for table in map(_uv_table, files):
        for key, value in (table | table.get("pip", {})).items():
            if key in ("index-url", "extra-index-url", "find-links", "no-index"):
                options[key] = " ".join(value) if isinstance(value, list) else str(value)
        for index in table.get("index", []):
            url = _with_named_login(index.get("name", ""), index["url"])
            option = "find-links" if index.get("format") == "flat" else "extra-index-url"
            if index.get("default") and option == "extra-index-url":
                options["index-url"] = url
            elif not index.get("explicit"):
                options[option] = f"{options.get(option, '')} {url}"
            if index.get("default") and option == "find-links":  # It takes the place of PyPI.
                options["index-url"] = Path(os.devnull).as_uri()
    return options


def _uv_table(path: Path) -> dict[str, Any]:
    try:
        table = read_toml(path)
    except OSError:
        return {}
    except ValueError as error:
        if path.name == "pyproject.toml":  # may have nothing to do with uv
            return {}
        raise SourceError(f"Cannot read uv's configuration {path} ({error}). Correct that file.") from error
    return table.get("tool", {}).get("uv", {}) if path.name == "pyproject.toml" else table
