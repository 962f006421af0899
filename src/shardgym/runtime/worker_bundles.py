"""`reserve` for CPU workers, in a pool or in the caller's own actors: their time limit, and their errors."""

import contextlib
import os
from typing import Any

from shardgym.cluster.head import SilentHeadError
from shardgym.cluster.protocol import Cluster, Purpose
from shardgym.config import arguments
from shardgym.errors import CPUCapacityError, PoolTimeoutError
from shardgym.placement.fit import Demand
from shardgym.runtime.reserving import NoRoomError, reserve

PG_TIMEOUT_VARIABLE = "SHARDGYM_PG_READY_TIMEOUT"
_XTUNER_VARIABLE = "XTUNER_PG_READY_TIMEOUT"
_PG_TIMEOUT_SECONDS = 180.0


def group_wait_seconds(given: float | None) -> float:
    if given is not None:
        return arguments.positive("pg_ready_timeout", given)
    for variable in (PG_TIMEOUT_VARIABLE, _XTUNER_VARIABLE):
        if text := os.environ.get(variable, "").strip():
            value: object = text
            with contextlib.suppress(ValueError):
                value = float(text)
            return arguments.positive(variable, value)
    return _PG_TIMEOUT_SECONDS


async def reserve_for_workers(cluster: Cluster, demand: Demand, seconds: float, purpose: Purpose) -> Any:
    """A placed group. Raises `CPUCapacityError` or `PoolTimeoutError`, and then holds nothing."""
    try:
        return (await reserve(cluster, demand, seconds, purpose=purpose)).reservation
    except SilentHeadError as error:
        raise PoolTimeoutError(
            f"The placement group for {demand.workers} CPU worker(s) was not made. {error}"
        ) from None
    except NoRoomError as error:
        if error.impossible:
            raise never_fits(demand, str(error)) from None
        raise PoolTimeoutError(
            f"The placement group for {demand.workers} CPU worker(s) was not ready in {seconds:g} s. {error}\n"
            f"Free some resources, or raise pg_ready_timeout or {PG_TIMEOUT_VARIABLE}."
        ) from None


def never_fits(demand: Demand, explanation: str) -> CPUCapacityError:
    return CPUCapacityError(
        f"{demand.workers} CPU worker(s) can never fit this cluster. {explanation}\n"
        "Ask for fewer or smaller workers, or add nodes."
    )
