from typing import Any


class Episode:
    def __init__(self, *args: Any, **kw: Any) -> None: ...
