"""Which GPUs a step sees, and by which variable.

Steps that overlap are all given the same GPUs, so they are shared out here. Unless `gres.conf` names the vendor,
Slurm lists them in every vendor's variable. verl refuses that, and so does Ray on an AMD node.
"""

import os
from collections.abc import Mapping
from pathlib import Path

from shardgym.errors import ShardGymError

_CUDA, _HIP, _LEVEL_ZERO = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ZE_AFFINITY_MASK"
# Each that may list the step's GPUs, and its vendor's. HIP counts within ROCR's list, so that is read first.
_VENDOR_OF = {_CUDA: _CUDA, "ROCR_VISIBLE_DEVICES": _HIP, _HIP: _HIP, _LEVEL_ZERO: _LEVEL_ZERO}
DEVICE_VARIABLES = (*_VENDOR_OF, "GPU_DEVICE_ORDINAL")
# In this order, since a host with NVIDIA's cards may have graphics in its CPU too.
_DRIVERS = {
    "dev/nvidiactl": _CUDA,
    "dev/kfd": _HIP,
    "sys/module/xe": _LEVEL_ZERO,
    "sys/module/i915": _LEVEL_ZERO,
}


def device_variable(env: Mapping[str, str], share: range | None, root: Path = Path("/")) -> dict[str, str]:
    """What replaces all `DEVICE_VARIABLES`. `share` has positions among the step's GPUs; None is all of them.

    Raises `ShardGymError` if the step has too few.
    """
    given = [name for name in _VENDOR_OF if name in env]
    if not given and share is None:
        return {}
    drivers = [name for path, name in _DRIVERS.items() if os.path.exists(root / path)]
    vendor = [*drivers, *map(_VENDOR_OF.__getitem__, given), _CUDA][0]
    given.sort(key=lambda name: _VENDOR_OF[name] != vendor)
    if share is None:
        return {vendor: env[given[0]]}
    ids = list(filter(None, env[given[0]].split(","))) if given else list(map(str, range(share.stop)))
    if share and len(ids) < share.stop:
        raise ShardGymError(
            f"This step needs {share.stop} GPUs of the node, and has {given[0]}={env[given[0]]}. "
            "Compare the group's gpus_per_node with the node's, and see what else sets that variable."
        )
    return {vendor: ",".join(ids[share.start : share.stop])}
