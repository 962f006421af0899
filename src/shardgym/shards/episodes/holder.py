from typing import Any


class EpisodeHolder:
    def __init__(self, *args: Any) -> None: ...

    def close(self, reason: str) -> None: ...

    def metrics(self) -> dict[str, float]:
        return {}
