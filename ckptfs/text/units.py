"""Parse and format values for people. Each parser takes text or a TOML value, and refuses ambiguity."""

import difflib
import math
import re
from collections.abc import Callable, Iterable
from datetime import UTC, datetime, tzinfo
from decimal import Decimal
from typing import TypeVar

from ckptfs.errors import UsageError

T = TypeVar("T")

MINUTE, HOUR, DAY = 60.0, 3600.0, 86400.0
_LAST_DATE = 253_370_764_800  # the year 9999, past which a wild mtime has no calendar day

_NUMBER = r"(?:\d+(?:_\d+)*(?:\.\d*)?|\.\d+)(?:e\+?\d{1,2})?"
_SIZE = re.compile(
    rf"({_NUMBER}) ?(?:([kmgtp])(i?)b?|(kilo|mega|giga|tera|peta|kibi|mebi|gibi|tebi|pebi)bytes?|b|bytes?|)"
)
_SPAN = re.compile(rf"({_NUMBER}) ?([a-z]+)(?:,? (?:and )?)?")
_SECONDS = {
    name: seconds
    for seconds, names in (
        (0.001, "ms msec millisecond milliseconds"),
        (1.0, "s sec secs second seconds"),
        (MINUTE, "m min mins minute minutes"),
        (HOUR, "h hr hrs hour hours"),
        (DAY, "d day days"),
        (7 * DAY, "w wk wks week weeks"),
        (30 * DAY, "mo month months"),
        (365 * DAY, "y yr yrs year years"),
    )
    for name in names.split()
}
_TRUE, _FALSE = ("1", "true", "yes", "on"), ("0", "false", "no", "off")


def _plain(value: object) -> str:
    text = " ".join(str(value).lower().split())
    if len(text) > 100:
        raise UsageError("The value is over 100 characters long. Shorten it.")
    return text


def parse_size(value: object) -> int:
    """Parse a size into bytes. `GB` and `G` are powers of 1000; `GiB` and `Gi` are powers of 1024."""
    found = _SIZE.fullmatch(_plain(value))
    if not found:
        raise UsageError(f"{value!r} is not a size. Write one such as 500GB or 1.5TiB.")
    number, letter, binary, word = found.groups("")
    base = 1024 if binary or word.endswith("bi") else 1000
    size = int(Decimal(number) * base ** " kmgtp".index((letter or word or " ")[0]))
    if size >= 1 << 63:
        raise UsageError(f"{value!r} is larger than any disk. Write a size such as 500GB.")
    return size


def parse_rate(value: object) -> int:
    """Parse bytes per second: a size, with or without `/s`, or bits as in `100Mbit/s` and `1Gbps`."""
    text = re.sub(r" ?/ ?s(ec)?$", "", str(value).strip(), flags=re.IGNORECASE)
    if bits := re.fullmatch(r"(.*[\d kKMGT])(?:bits?|bps)|(.*[MG])b|(.*[mg])bits?", text):
        return parse_size(bits[1] or bits[2] or bits[3]) // 8
    return parse_size(text.removesuffix("ps") if text.endswith("Bps") else text)


def parse_duration(value: object) -> float:
    """Parse a duration, such as `1h30m`, into seconds. A bare number is seconds; a month is 30 days."""
    text = _plain(value)
    if re.fullmatch(_NUMBER, text):
        return float(text)
    seconds, position = 0.0, 0
    while (part := _SPAN.match(text, position)) and part[2] in _SECONDS:
        seconds += float(part[1]) * _SECONDS[part[2]]
        position = part.end()
    if not text or position < len(text):
        raise UsageError(f"{value!r} is not a duration. Write one such as 90s, 15min, 36h or 7d.")
    return seconds


def parse_count(value: object) -> int:
    text = _plain(value)
    if not re.fullmatch(_NUMBER, text) or re.search(r"\.\d{3}$", text) or float(text) % 1:
        raise UsageError(f"{value!r} is not a count. Write a whole number such as 3 or 1000.")
    return int(Decimal(text))


def parse_percent(value: object) -> float:
    text = _plain(value).removesuffix("%").strip()
    if not re.fullmatch(_NUMBER, text) or float(text) > 100:
        raise UsageError(f"{value!r} is not a percentage. Write one from 0 to 100.")
    return float(text)


def parse_switch(value: object) -> bool:
    if _plain(value) not in _TRUE + _FALSE:
        raise UsageError(f"{value!r} is neither on nor off. Write true or false.")
    return _plain(value) in _TRUE


def parse_text(value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise UsageError("The value is empty or is not text. Write it in double quotes.")
    return value.strip()


def one_of(*choices: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        if _plain(value) not in choices:
            raise UsageError(f"{value!r} is not a choice. Write one of {', '.join(choices)}.")
        return _plain(value)

    return parse


def parse_named(name: str, parse: Callable[[object], T], value: object) -> T:
    """Parse `value`, and say in any error where it came from."""
    try:
        return parse(value)
    except UsageError as error:
        raise UsageError(f"{name}: {error}") from None


def unknown_key(key: str, known: Iterable[str]) -> UsageError:
    names = sorted(known)
    close = difflib.get_close_matches(key[:100], names, n=1)
    advice = f"Did you mean {close[0]}?" if close else f"The keys are {', '.join(names)}."
    return UsageError(f"There is no key {key[:100]!r}. {advice}")


def as_datetime(seconds: float, tz: tzinfo | None = UTC) -> datetime:
    """Convert seconds since the epoch, kept within the years 1970 to 9999. With `tz` None it is naive."""
    return datetime.fromtimestamp(min(max(seconds, 0), _LAST_DATE), tz)


def format_size(size: float) -> str:
    """Format with three digits in decimal units, such as `1.54 GB`."""
    unit = "B"
    for larger in ("kB", "MB", "GB", "TB", "PB"):
        if abs(size) < 999.5:
            break
        size, unit = size / 1000, larger
    return f"{size:.3g} {unit}"


def format_duration(seconds: float) -> str:
    """Format with the two largest units, such as `1 h 30 min`."""
    if not math.isfinite(seconds):
        return "forever"
    if seconds < 9.95:
        return f"{max(round(seconds, 2), 0):.2g} s"
    whole = round(seconds)
    parts = [(whole // 86400, "d"), (whole // 3600 % 24, "h"), (whole // 60 % 60, "min"), (whole % 60, "s")]
    first = next(index for index, (count, _) in enumerate(parts) if count)
    return " ".join(f"{count} {unit}" for count, unit in parts[first : first + 2] if count)
