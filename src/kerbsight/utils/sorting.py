"""Natural sort order."""

import re


def pad_numbers(name: str) -> str:
    """Return a key that sorts frame9 before frame10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)
