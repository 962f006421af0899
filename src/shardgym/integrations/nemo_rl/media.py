"""Finding images, video and audio. The trainer would need their tensors, which we do not make."""

from collections.abc import Mapping
from typing import Any

REMEDY = "shardgym converts text alone. Use NeMo RL's own spinup_nemo_gym_actor for this recipe."
_PART_TYPES = tuple(
    form.format(medium) for medium in ("image", "video", "audio") for form in ("{}", "input_{}", "{}_url")
)


def medium_in(items: Any) -> str | None:
    """The type of the first part of these Responses items that is no text."""
    for item in items if isinstance(items, list) else ():
        if not isinstance(item, Mapping):
            continue
        if item.get("type") in _PART_TYPES:
            return str(item["type"])
        if found := medium_in(item.get("content")) or medium_in(item.get("output")):
            return found
    return None
