"""Players' names, made safe for a path or a column's heading."""

import hashlib
from collections import Counter
from collections.abc import Hashable, Sequence

_LONGEST, _KEPT = 100, 24  # Bytes, and characters. A file's name may have 255 bytes.


def labels_of(names: Sequence[Hashable]) -> dict[Hashable, str]:
    """Each name with %XX in place of all but letters, digits, "_" and an inner "-"."""
    texts = [str(name) for name in names]
    if repeated := [text for text, count in Counter(texts).items() if count > 1]:
        raise ValueError(f"Several players are named {repeated[0]!r}; give each its own name.")
    escaped = [_escape(text) for text in texts]
    alike = Counter(label.casefold() for label in escaped)  # Some file systems ignore case.
    labels = {}
    for name, label in zip(names, escaped, strict=True):
        if not 0 < len(label.encode()) <= _LONGEST or alike[label.casefold()] > 1:
            label = f"{label[:_KEPT]}~{hashlib.sha256(label.encode()).hexdigest()[:8]}"
        labels[name] = label
    return labels


def _escape(text: str) -> str:
    return "".join(
        character
        if character.isalnum() or character == "_" or (character == "-" and i)
        else "".join(f"%{byte:02X}" for byte in character.encode(errors="surrogatepass"))
        for i, character in enumerate(text)
    )
