"""Times of day. math-verify reads a colon as a division: 2:00 as 2/0, and 2:30 as equal to 1:15."""

import re
from dataclasses import dataclass
from math import gcd

_TYPESETTING = re.compile(r"\\(?:text[a-z]*|mbox|mathrm)|[{} .]|o'clock")
_TIME = re.compile(r"(\d\d?)(?::([0-5]\d))?(?::([0-5]\d))?(?:([ap])m)?")


@dataclass(frozen=True)
class Time:
    """`half` is `a`, `p` or absent. `certain` is false for what may be a ratio, as 3:10 may."""

    hour: int
    minute: int
    second: int
    half: str | None
    certain: bool

    @property
    def hour_of_day(self) -> int:
        return self.hour if self.half is None else self.hour % 12 + 12 * (self.half == "p")


def read_time(text: str) -> Time | None:
    if ":" not in text and "m" not in text.lower():
        return None
    found = _TIME.fullmatch(_TYPESETTING.sub("", text.lower()))
    if found is None or re.search(r"\d\.\d", text):
        return None
    hour, minute, second, half = found.groups()
    if not (minute or half) or int(hour) > (12 if half else 24):
        return None
    padded = any(part.startswith("0") for part in (hour, minute, second) if part)
    # A ratio would be in its lowest terms.
    certain = bool(half) or padded or gcd(int(hour), int(minute), int(second or 0)) > 1
    return Time(int(hour), int(minute or 0), int(second or 0), half, certain)


def same_time(one: Time, other: Time) -> bool:
    """2:00 p.m. is 14:00, and also 2:00, where the question has settled the half of the day."""
    same_face = one.hour == other.hour and None in (one.half, other.half)
    same_hour = same_face or one.hour_of_day == other.hour_of_day
    return same_hour and (one.minute, one.second) == (other.minute, other.second)


def is_the_hour(time: Time, text: str) -> bool:
    """Whether `text` is the bare hour of a time on the hour, as GSM8K gives it."""
    hours = {str(time.hour), str(time.hour_of_day)}
    return time.minute == time.second == 0 and _TYPESETTING.sub("", text.replace(".", ",")) in hours
