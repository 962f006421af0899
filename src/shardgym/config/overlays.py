"""Who owns each overlay: a block key whose mapping configures a Gym server."""

from collections.abc import Mapping, Sequence
from typing import Any

from shardgym.config.fields import Section, did_you_mean
from shardgym.config.keys import BLOCK_KEYS, GYM_SETTINGS, TRAINER_KEYS


def overlay_names(block: Mapping[Any, Any]) -> list[str]:
    others = {*BLOCK_KEYS, *GYM_SETTINGS, *TRAINER_KEYS, "config_paths"}
    return [str(key) for key, value in block.items() if isinstance(value, Mapping) and key not in others]


def claim_overlays(block: Section, shards: Sequence[Section]) -> list[set[str]]:
    """The overlays that each shard gets. Notes unknown, double and missing claims."""
    inventory = overlay_names(block.values)
    listing = f"The block's overlays: {', '.join(inventory) or 'none'}."
    owners: dict[str, str] = {}

    def claim(section: Section, key: str) -> set[str]:
        names = section.texts(key)
        for name in names:
            if name not in inventory:
                section.note(
                    key, f"claims unknown overlay {name!r}.{did_you_mean(name, inventory)} {listing}"
                )
            elif name in owners:
                section.note(
                    key,
                    f"claims {name!r}, which {owners[name]} has already claimed. Claim it once; "
                    f"common_inherited_overlays gives it to every shard. {listing}",
                )
            else:
                owners[name] = section.path_of(key)
        return set(names)

    common = claim(block, "common_inherited_overlays")
    claims = [common | claim(shard, "inherited_overlays") for shard in shards]
    if len(shards) == 1:
        return [set(inventory)]
    for name in inventory:
        if shards and name not in owners:
            block.note(
                name,
                "this overlay is unclaimed. Add it to one shard's inherited_overlays or to "
                f"common_inherited_overlays, or set it to null. {listing}",
            )
    return claims
