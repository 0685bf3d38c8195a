"""Making text safe for a terminal or a log, whoever chose the names in it."""


def escaped(text: str) -> str:
    """Return `text` as one line, with each character that is not printable written as in Python."""
    return text if text.isprintable() else "".join(map(_escaped, text))


def _escaped(character: str) -> str:
    if "\udc80" <= character <= "\udcff":  # It stands for a byte that is not UTF-8.
        return f"\\x{ord(character) & 0xFF:02x}"
    return character if character.isprintable() else character.encode("unicode_escape").decode()
