"""Makes users' text safe to show."""

import unicodedata


def visible(text: str) -> str:
    """Return the text on one line, with control characters spelt out."""
    return spelt(" ".join(text.split()))


def spelt(text: str) -> str:
    """Return the text with its control characters, line ends included, spelt out."""
    return "".join(
        ascii(c)[1:-1] if unicodedata.category(c) in ("Cc", "Cs") or c in _REORDERING else c
        for c in text
    )


_REORDERING = "\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069"
