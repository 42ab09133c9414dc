"""Showing a user's text where control characters would act, or break the output."""

import unicodedata

# Controls, invisible formatting such as a change of direction, lone surrogates, and breaks of lines.
_UNSAFE = {"Cc", "Cf", "Cs", "Cn", "Zl", "Zp"}
_JOINERS = "\u200c\u200d"  # part of the spelling in some scripts


def printable(text: object) -> str:
    """`text` on one line, with an escape such as `\\x1b` for each character that is not to be printed."""
    return "".join(
        ascii(character)[1:-1]
        if unicodedata.category(character) in _UNSAFE and character not in _JOINERS
        else character
        for character in str(text)
    )
