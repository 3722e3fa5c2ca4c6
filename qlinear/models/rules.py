"""Which scheme each layer gets: a preset's name, or a user's TOML or JSON file."""

import difflib
import fnmatch
import os
from collections.abc import Collection, Iterable
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

from qlinear.scheme import OPTIONS, Scheme, given_options, load_scheme, presets
from qlinear.textfiles import read_config

PRESET_KEYS = ("weights", "activations", "activation_scope")  # so that a copy of a preset's file works too
CHOICE_KEYS = ("scheme", "static_activations", *OPTIONS)

Config = str | os.PathLike[str] | Scheme
Patterns = str | Iterable[str]


class Choice(NamedTuple):
    scheme: Scheme
    static: bool | None = None  # activation scales. None: for fp8-tensor, if there is calibration text

    def is_static(self, calibrated: bool) -> bool:
        return calibrated and self.scheme.activation_scope == "tensor" if self.static is None else self.static


@dataclass
class Rules:
    default: Choice
    layers: list[tuple[str, Choice]]  # the first pattern that matches wins
    skip: list[str]

    def skips(self, names: Collection[str]) -> bool:
        return any(name_matches(name, pattern) for pattern in self.skip for name in names)

    def matching(self, names: Collection[str]) -> list[str]:
        """The patterns of the rules that match, in order."""
        return [pattern for pattern, _ in self.layers if any(name_matches(name, pattern) for name in names)]

    @property
    def patterns(self) -> list[str]:
        return [*self.skip, *(pattern for pattern, _ in self.layers)]

    def choice_for(self, pattern: str | None) -> Choice:
        return next((choice for one, choice in self.layers if one == pattern), self.default)

    def check_patterns(self, modules: Collection[str]) -> None:
        for pattern in self.patterns:
            if not any(name_matches(name, pattern) for name in modules):
                dots = pattern.count(".")
                runs = {".".join(name.split(".")[-dots - 1 :]) for name in modules}
                raise ValueError(
                    f"the pattern {pattern!r} matches no module of the model{_suggestion(pattern, runs)} A pattern is "
                    "a run of a name's dotted parts, and may use shell wildcards"
                )


def name_matches(name: str, pattern: str) -> bool:
    """Whether the pattern, with shell wildcards, is a run of the name's dotted parts."""
    return bool(name) and fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")


def as_list(patterns: Patterns) -> list[str]:
    return [patterns] if isinstance(patterns, str) else list(patterns)


def load_rules(config: Config, skip: Patterns = (), include: Patterns = (), **options: Any) -> Rules:
    """`options` replace those of the file's own scheme. `skip` adds to its list, and `include` to its rules."""
    if isinstance(config, str | os.PathLike) and config not in presets():
        rules = _read_rules(config, given_options(options))
    else:
        rules = Rules(Choice(load_scheme(config, **options)), [], [])
    rules.layers += [(pattern, rules.default) for pattern in as_list(include)]
    rules.skip += as_list(skip)
    return rules


def _read_rules(config: str | os.PathLike[str], overrides: dict[str, Any]) -> Rules:
    if not (path := Path(config).expanduser()).exists() or path.is_dir():
        raise ValueError(
            f"unknown scheme {str(config)!r}, which is neither a file nor a preset"
            f"{_suggestion(str(config), presets())} The presets are {', '.join(presets())}"
        )
    values = read_config(path)
    try:
        return _parse(values, overrides)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from None


def _parse(values: Any, overrides: dict[str, Any]) -> Rules:
    _check_keys(values, (*CHOICE_KEYS, *PRESET_KEYS, "skip", "layers"))
    if any(key in values for key in PRESET_KEYS):
        values = values | {"scheme": _preset_with(values)}
    if "scheme" not in values:
        raise ValueError('it needs a scheme, such as scheme = "w4a16"')
    default, rules = _choice(values | overrides, None), []
    if not isinstance(layers := values.get("layers", []), list):
        raise TypeError("layers must be a list of tables; write [[layers]] above each")
    for rule in layers:
        _check_keys(rule, (*CHOICE_KEYS, "match"))
        if not rule.get("match"):
            raise ValueError('each of the layers needs a pattern, such as match = "down_proj"')
        rules += [(pattern, _choice(rule, default)) for pattern in _patterns(rule, "match")]
    return Rules(default, rules, _patterns(values, "skip"))


def _preset_with(values: dict[str, Any]) -> str:
    """The preset that has these types."""
    defaults = {field.name: field.default for field in fields(Scheme)}
    wanted = {key: values.get(key, defaults[key]) for key in PRESET_KEYS}
    fitting = [one for one in presets().values() if all(getattr(one, key) == value for key, value in wanted.items())]
    if "scheme" in values or not fitting:
        raise ValueError(f"give either a scheme, or {', '.join(PRESET_KEYS)} as one of the presets has them")
    return min(fitting, key=lambda one: one.symmetric != values.get("symmetric", True)).name


def _choice(values: dict[str, Any], inherited: Choice | None) -> Choice:
    if inherited is None or "scheme" in values:
        if (name := str(values["scheme"])) not in presets():
            raise ValueError(
                f"unknown scheme {name!r}{_suggestion(name, presets())} The presets are {', '.join(presets())}"
            )
        inherited = Choice(presets()[name])
    scheme = replace(inherited.scheme, **{key: values[key] for key in OPTIONS if key in values})
    static = values.get("static_activations", inherited.static)
    if not isinstance(static, bool | None):
        raise TypeError(f"static_activations must be true or false, not {static!r}")
    if static and scheme.activations is None:
        raise ValueError(f"{scheme.name} does not quantize activations, so they cannot be static")
    return Choice(scheme, static)


def _patterns(values: dict[str, Any], key: str) -> list[str]:
    found = [values[key]] if isinstance(values.get(key), str) else values.get(key, [])
    if not isinstance(found, list) or not all(isinstance(pattern, str) and pattern for pattern in found):
        raise TypeError(f"{key} must be a pattern or a list of patterns, not {found!r}")
    return found


def _check_keys(values: Any, known: Collection[str]) -> None:
    if not isinstance(values, dict):
        raise TypeError(f"expected a table of keys and values, not {values!r}")
    for key in values:
        if key not in known:
            # In TOML, a key below [[layers]] belongs to that table.
            hint = " Put it above the first [[layers]]." if key == "skip" else ""
            raise ValueError(f"unknown key {key!r}{_suggestion(key, known)}{hint} The keys here are {', '.join(known)}")


def _suggestion(word: str, candidates: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, sorted(candidates), n=1, cutoff=0.5)
    return f". Did you mean {close[0]!r}?" if close else "."
