"""Keeps text from users' files as text. Like errors.py, any part may use it."""


def printable(text: str) -> str:
    """With control characters spelt out, so that they neither steer a terminal nor break XML."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
