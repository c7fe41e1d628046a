"""Keep a database's password out of everything that is printed or written."""

import re
from urllib.parse import unquote

_IN_AUTHORITY = re.compile(r"(://[^:/@\s]*:)(\S*)(@)")
_IN_QUERY = re.compile(r"(?i)([?&;]\w*(?:password|passwd|pwd)=)([^&;\s]*)()")


def redact(text: str, *urls: str) -> str:
    """``text`` without the password of any URL in it, and without those of ``urls`` wherever they stand."""
    for url in urls:
        for _, password, _ in _find(url):
            for spelling in filter(None, (password, unquote(password))):
                text = re.sub(rf"(?<![^\W_]){re.escape(spelling)}(?![^\W_])", "***", text)
    return _IN_QUERY.sub(r"\1***", _IN_AUTHORITY.sub(r"\1***\3", text))


def redact_argument(argument: str) -> str:
    """One command-line argument, in which a password may hold spaces."""
    return redact(re.sub(r"(://[^:/@]*:).*@", r"\1***@", argument))


def _find(url: str) -> list[tuple[str, str, str]]:
    return re.findall(r"(://[^:/@]*:)(.*)(@)", url) + _IN_QUERY.findall(url)
