"""Letting a reader mask a job's secrets, without giving it those secrets."""

import hashlib
from collections.abc import Iterable

from shardgym.redaction import MASK

# A secret's length, its first character, and its salted hash.
Fingerprint = tuple[int, str, str]
_SHORTEST_LINE = 6


def fingerprints(secrets: Iterable[str], salt: str) -> list[Fingerprint]:
    """Of each line of each secret, as logs are read by the line. The longest comes first."""
    lines = {line.strip() for secret in secrets for line in secret.splitlines()}
    found = ((len(line), line[0], _digest(line, salt)) for line in lines if len(line) >= _SHORTEST_LINE)
    return sorted(found, reverse=True)


def mask(text: str, prints: Iterable[Fingerprint], salt: str) -> str:
    for length, first, digest in prints:
        at = text.find(first)
        while 0 <= at <= len(text) - length:
            if _digest(found := text[at : at + length], salt) == digest:
                text = text.replace(found, MASK)
                break
            at = text.find(first, at + 1)
    return text


def _digest(text: str, salt: str) -> str:
    return hashlib.blake2b((salt + text).encode(errors="surrogatepass"), digest_size=8).hexdigest()
