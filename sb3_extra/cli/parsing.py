"""Read a command line: its errors, its kinds of value, and which flags were typed."""

import argparse
import ast
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

from sb3_extra.common.checks import nearest
from sb3_extra.saving.secrets import redact


class Parser(argparse.ArgumentParser):
    """Its errors are one line, and name the nearest flag or choice.

    A command's ``args.given`` has the spelling of each flag that was typed, by its attribute's name.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(formatter_class=argparse.RawDescriptionHelpFormatter, **kwargs)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        namespace, unknown = super().parse_known_args(args, namespace)
        if unknown:
            word = re.split("[=:]", next((word for word in unknown if word.startswith("-")), unknown[0]))[0]
            self.error(f"unknown argument {word}.{nearest(word, self._option_string_actions)}")
        if self._subparsers is None:
            blank = argparse.Namespace(**dict.fromkeys(action.dest for action in self._actions))
            typed = vars(super().parse_known_args(args, blank)[0])
            flags = {action.dest: "/".join(action.option_strings) for action in self._actions if action.option_strings}
            namespace.given = {name: flag for name, flag in flags.items() if typed[name] is not None}
        return namespace, unknown

    def error(self, message: str) -> NoReturn:
        if wrong := re.search(r"invalid choice: '(.*)' \(choose from (.*)\)", message):
            message += "." + nearest(wrong[1], re.findall(r"\w+", wrong[2]))
        self.exit(2, redact(f"{self.prog}: error: {message} See {self.prog} --help.\n"))


def defaults_of(add_arguments: Callable[[Any], None]) -> dict[str, Any]:
    """The flags that a function adds, by their attributes' names."""
    add_arguments(parser := argparse.ArgumentParser())
    return vars(parser.parse_args([]))


def refuse_unused(args: argparse.Namespace, names: Iterable[str], when: str) -> None:
    """Refuse those of these flags that were typed."""
    if flags := [args.given[name] for name in names if name in args.given]:
        has, it = ("has", "it") if len(flags) == 1 else ("have", "them")
        raise ValueError(f"{', '.join(flags)} {has} no effect {when}. Leave {it} out.")


def true_or_false(text: str) -> bool:
    if text.lower() not in ("true", "yes", "on", "1", "false", "no", "off", "0", ""):
        raise argparse.ArgumentTypeError(f"it must be true or false, not {text!r}.")
    return text.lower() in ("true", "yes", "on", "1")


def at_least(low: int) -> Callable[[str], int]:
    """Reads an integer, also from ``1e5`` or ``100_000``."""

    def whole_number(text: str) -> int:
        try:
            value = float(text)
        except ValueError:
            value = float("nan")
        if not value.is_integer() or value < low:
            raise argparse.ArgumentTypeError(f"it must be a whole number of at least {low}, not {text!r}.")
        return int(value)

    return whole_number


def positive(text: str) -> float:
    if not 0 < float(text) < float("inf"):
        raise argparse.ArgumentTypeError(f"it must be a number above 0, not {text!r}.")
    return float(text)


class Pairs(argparse.Action):
    """Collects ``key:value`` words as text, for ``read_pairs``."""

    def __call__(self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, values: Any, flag: Any = None) -> None:
        pairs = dict(getattr(namespace, self.dest) or {})
        for word in values:
            if not (match := re.fullmatch(r"(\w+)[:=](.+)", word, re.DOTALL)):
                parser.error(f"{flag} takes words of the form key:value, with no space, not {word!r}.")
            pairs[match[1]] = match[2]
        setattr(namespace, self.dest, pairs)


def read_pairs(pairs: dict[str, str] | None, unevaluated: Sequence[str] = ()) -> dict[str, Any] | None:
    """Each value is a Python expression, as in rl-zoo. One that isn't, such as a name or a path, stays text.

    :param unevaluated: Keys whose expressions rl-zoo evaluates later. As text they can be saved in a config.
    """
    from sb3_extra.zoo.config.settings import evaluate_text

    def read(key: str, text: str) -> Any:
        if text.lower() in ("true", "false"):
            return text.lower() == "true"
        try:
            return ast.literal_eval(text)
        except (ValueError, SyntaxError):
            if key in unevaluated or ("(" not in text and re.search(r"[^\d\s.eE_+*/-]|^\d{4}-\d\d-\d\d$", text)):
                return text
        try:
            return evaluate_text(key, text)
        except ValueError:
            if re.match(r"[\w.]+\(|[\[{(]", text):
                raise
            return text

    return {key: read(key, text) for key, text in pairs.items()} if pairs else None
