"""Names come from users' files and from the network, so they are never escapes or lines of their own."""


def printable(text: str) -> str:
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text)


def single_line(text: str) -> str:
    """For a client's text, which must not pass for a line of taktd's own."""
    return text.replace("\n", "\\n")
