"""What a backend tells the model gateway. It crosses to interpreters that lack our packages."""

import re
from dataclasses import dataclass, field
from urllib.parse import quote

POLICY = "policy"
#: A request names its row's number in this header. `JUDGING` follows if its answer goes into the reward.
ROW_HEADER = "x-shardgym-row"
JUDGING = ";judging"
#: Between Gym's servers, this one has the id of the row's outcome.
ID_HEADER = f"{ROW_HEADER}-id"
#: The gateway puts the real key wherever a header has this.
KEY_STAND_IN = "held-by-the-gateway"
_REFUSAL = re.compile(r"\[HTTP (\d{3}) from model (.+?)\] (.*)", re.DOTALL)


@dataclass(frozen=True)
class Model:
    """The policy or a judge: URLs that all serve it, and the routes whose rows may call it. None is all.

    `url_file` is a file that names its URL when that moves. `is_gyms` says that a model server of NeMo Gym is
    its client. Gym would score some refusals, and hold others against later rows, so it gets them as a 424
    with `refusal_text`.
    """

    name: str
    urls: tuple[str, ...] = field(repr=False)
    api_key: str | None = field(default=None, repr=False)
    is_policy: bool = False
    routes: frozenset[str] | None = None
    url_file: str | None = None
    url_file_grace_seconds: float = 300.0
    is_gyms: bool = False


def model_url(gateway_url: str, name: str) -> str:
    """The `base_url` for a client of that model."""
    return f"{gateway_url}/{quote(name, safe='')}/v1"


def url_variable(name: str) -> str:
    """The environment variable that has that URL, in a worker."""
    return f"SHARDGYM_{name.upper()}_URL"


def refusal_text(model: str, status: int, text: str) -> str:
    return f"[HTTP {status} from model {model}] {text}"


def read_refusal(text: str) -> tuple[str, int, str] | None:
    """The arguments of a `refusal_text` that ends this text."""
    found = _REFUSAL.search(text)
    return (found[2], int(found[1]), found[3]) if found else None
