"""Keep passwords, tokens and keys out of everything that is printed or written."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote

HIDDEN = "***"

_WORDS = "pass|pin|pwd|passphrase|passcode|secrets|credentials?|auth|authorization|bearer|cookie|signature|sig"
_NAME = re.compile(rf"((.*_)?({_WORDS}|(api|access|secret|private)?key)|.*(password|passwd|token|secret))(_(id|value|\d+))?")
# A key or a token is about the task if one of these comes first.
_TASK_WORDS = "obs|observation|info|goal|reward|action|mask|state|image|pixels?|render|success|sort|eos|bos|pad|unk|start|end"
_TASK_NAME = re.compile(rf"(.*_)?({_TASK_WORDS})_(key|token)")
# In a URL that stands alone, a password may have spaces.
_WHOLE_URL = re.compile(r"\A\S*?://[^:/@\s]*:(.*)@[^@\s]*\Z")
_IN_AUTHORITY = re.compile(r"://(?:[^:/@\s]*:(?P<password>\S*)|(?P<token>[^:/@\s]{16,}))@")
_IN_PAIR = re.compile(rf"(?i)(?<![\w-])(?P<name>[\w-]*(?:{_WORDS}|key|password|passwd|token|secret)[\w-]*)=([^&;\s]+)")


def is_secret_name(name: object) -> bool:
    """Whether an argument of this name, such as ``api_key`` or ``X-Auth-Token``, is meant to hold a secret."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", "_", str(name)).strip("_").lower()
    return bool(_NAME.fullmatch(words)) and not _TASK_NAME.fullmatch(words)


def _span_of_secret(match: re.Match[str]) -> tuple[int, int] | None:
    """In each pattern, the secret is the last group that has matched. A pair holds one only if its name says so."""
    return match.span(match.lastindex or 0) if match.re is not _IN_PAIR or is_secret_name(match["name"]) else None


def _hidden(match: re.Match[str]) -> str:
    if (span := _span_of_secret(match)) is None:
        return match[0]
    return match.string[match.start() : span[0]] + HIDDEN + match.string[span[1] : match.end()]


def _in_text(text: str) -> list[str]:
    urls = list(_WHOLE_URL.finditer(text)) or _IN_AUTHORITY.finditer(text)
    return [text[slice(*span)] for match in (*urls, *_IN_PAIR.finditer(text)) if (span := _span_of_secret(match))]


def _is_code(value: Any) -> bool:
    """A password of digits may arrive as a number."""
    return type(value) is int and value >= 1000


def _named_secrets(value: Any, place: str, is_secret: bool) -> Iterator[tuple[str, str]]:
    if isinstance(value, bytes) or (is_secret and _is_code(value)):
        value = value.decode("latin1") if isinstance(value, bytes) else str(value)
    if isinstance(value, str):
        yield from ((f"{place}/{number}", secret) for number, secret in enumerate([value] if is_secret else _in_text(value)))
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _named_secrets(item, f"{place}/{key}", is_secret or (isinstance(key, str) and is_secret_name(key)))


def find_secrets(value: Any) -> dict[str, str]:
    """Each secret in a text or in nested arguments, by a name for its place.

    A secret is the text under a name such as ``password``, the password of a URL, or the value in ``token=...``.
    """
    return {place: secret for place, secret in _named_secrets(value, "", False) if secret and secret != HIDDEN}


def replace_secret(text: str, secret: str, replacement: str) -> str:
    """Replace a secret wherever it is not part of a longer word."""
    return re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])", lambda _: replacement, text)


def redact(text: str, secrets: Iterable[str] = ()) -> str:
    """The text without its own secrets, and without the given ones wherever they stand."""
    for secret in sorted(secrets, key=len, reverse=True):
        text = replace_secret(replace_secret(text, secret, HIDDEN), unquote(secret), HIDDEN)
    for pattern in (_WHOLE_URL, _IN_AUTHORITY, _IN_PAIR):
        text = pattern.sub(_hidden, text)
    return text


def without_secrets(value: Any, is_secret: bool = False) -> Any:
    """A copy of nested arguments with ``***`` in place of each secret."""
    if is_secret and ((isinstance(value, str | bytes) and value) or _is_code(value)):
        return HIDDEN
    if isinstance(value, str):
        return redact(value)
    if isinstance(value, dict):
        return {key: without_secrets(item, is_secret or is_secret_name(key)) for key, item in value.items()}
    return type(value)(without_secrets(item, is_secret) for item in value) if type(value) in (list, tuple) else value
