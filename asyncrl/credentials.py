"""Keep passwords, tokens and keys out of the files and messages that describe a run."""

import re
import urllib.parse
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

HIDDEN = "***"
_SECRET_NAME = re.compile(
    r"(password|passwd|passphrase|secret|token|credentials?|authorization|signature|cookie"
    r"|(api|access|secret|private|account)_?key(_id)?|connection_string"
    r"|(^|_)(pass|pwd?|auth|sig|sas|jwt|pat))$"
)
# In machine learning, such a key or token is part of the data.
_DATA_NAME = re.compile(
    r"(^|_)(obs|observation|image|goal|state|action|mask|reward|info|bos|eos|pad|unk|sep|start|stop)"
    r"_(key|token)$"
)
_PLAIN_WORD = re.compile(r"[a-z_]{0,15}|[^*]{0,4}")
# In each pattern, the group `secret` is hidden. With a group `name`, only if that name is secret.
_PATTERNS = [
    re.compile(pattern)
    for pattern in (
        r"://[^/\s:]*:(?!\d+/|:)(?P<secret>(?:(?!://)\S)+)@",
        r"https?://(?P<secret>[^/\s:@]+)(?::[^/\s@]*)?@",  # Git hosts take a token as the user.
        r"[?&;](?i:key|code)=(?P<secret>[^\s&#'\"]+)",
        r"\b(?:Bearer|Basic) (?P<secret>[\w.~+/=-]{12,})",
        r"\b(?P<secret>(?:sk-|gh[pousr]_|github_pat_|glpat-|hf_|xox[abp]-)[\w-]{20,}|A[KS]IA\w{16})",
        r"(?<![\w-])(?P<name>[\w-]+)['\"]? ?[=:] ?(['\"])(?=(?P<secret>.*?)\2)",
        r"(?<!\S)--(?P<name>[\w-]+) (?=(?P<secret>'[^']*'|[^\s-]\S*))",
        r"(?<![\w-])(?P<name>[\w-]+)=(?=(?P<secret>[^\s&;'\"]+))",
    )
]
_LARGEST_COUNT = 99_999  # As in max_token=2048.
_SHORTEST_KNOWN = 4  # A shorter secret would match parts of unrelated words.


def is_secret(name: object, value: object) -> bool:
    """Whether a setting of this name holds a credential."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|\W+", "_", str(name)).lower().strip("_")
    if value == "" or _DATA_NAME.search(words):
        return False
    if not isinstance(value, str):  # A flag reads a password of digits as a number.
        return (
            type(value) is int
            and bool(_SECRET_NAME.search(words))
            and (value > _LARGEST_COUNT or words.endswith(("password", "passwd")))
        )
    is_key = words.rpartition("_")[2] == "key" and not _PLAIN_WORD.fullmatch(value)
    return is_key or bool(_SECRET_NAME.search(words))


def secrets_in(value: Any, name: object = "") -> set[str]:
    """The credentials in a text, or in nested dicts and lists."""
    if isinstance(value, Mapping):
        return set().union(*(secrets_in(item, key) for key, item in value.items()))
    if isinstance(value, list | tuple):
        return set().union(*(secrets_in(item, name) for item in value))
    if is_secret(name, value):
        return {str(value)}
    found = {value[start:stop] for start, stop in _spans(value)} if isinstance(value, str) else ()
    return {*found, *map(urllib.parse.unquote, found)}


def hide(value: Any, known: Iterable[str] = (), name: object = "") -> Any:
    """A copy of a text, or of nested dicts and lists, with HIDDEN in place of each credential.

    Args:
        known: Credentials to hide wherever they occur, as in the error message of a library.
    """
    if isinstance(value, Mapping):
        return {key: hide(item, known, key) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [hide(item, known, name) for item in value]
    if is_secret(name, value):
        return HIDDEN
    if not isinstance(value, str):
        return value
    spans = _spans(value)
    for secret in known:
        if len(secret) >= _SHORTEST_KNOWN:
            spans += [match.span() for match in re.finditer(re.escape(secret), value)]
    text, position = "", 0
    for start, stop in sorted(spans):
        if start >= position:
            text += value[position:start] + HIDDEN
        position = max(position, stop)
    return text + value[position:]


def hide_in_command(words: Sequence[str], known: Iterable[str] = ()) -> list[str]:
    """Covers `--token X`, `--token=X` and `--env-arg token=X`, where X may hold spaces."""
    hidden = []
    for previous, word in zip(["", *words], words, strict=False):
        flag = previous if previous.startswith("-") and "=" not in previous else ""
        pair = re.fullmatch(r"((?:-[\w-]+=)?[\w.-]+)=(.*)", word, re.S)
        if not word.startswith("--") and is_secret(flag, word):
            hidden.append(HIDDEN)
        elif pair and is_secret(pair[1], pair[2]):
            hidden.append(f"{pair[1]}={HIDDEN}")
        else:
            hidden.append(hide(word, known))
    return hidden


def _spans(text: str) -> list[tuple[int, int]]:
    matches = [match for pattern in _PATTERNS for match in pattern.finditer(text)]
    return [
        match.span("secret")
        for match in matches
        if "name" not in match.groupdict() or is_secret(match["name"], match["secret"])
    ]
