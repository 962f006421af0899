"""The worker's side of a replica: it starts, checks, revives and closes the backend, as the actor asks."""

import asyncio
import functools
import os
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

from shardgym.backends.base import Backend, BackendContext, Catalog
from shardgym.backends.listener import Listener
from shardgym.backends.models import model_url, url_variable
from shardgym.cluster.loop_thread import LoopThread
from shardgym.outcome import Failure, text_of
from shardgym.runtime.tasks import Tasks
from shardgym.shards.messages import Rows
from shardgym.shards.worker.episodes.service import EpisodeService
from shardgym.shards.worker.failures import is_own_cancellation, start_failure
from shardgym.shards.worker.frames import frame
from shardgym.shards.worker.locating import RowLocator
from shardgym.shards.worker.running_rows import RunningRows
from shardgym.shards.worker.shared_state import HELD_UNTIL, VECTOR_ENVS
from shardgym.shards.worker_messages import (
    Announced,
    CancelRows,
    Check,
    Checked,
    Failed,
    FromWorker,
    Listen,
    Locate,
    Models,
    Note,
    OpenPort,
    PortOpened,
    Progress,
    Ready,
    Refusing,
    Reviewed,
    Revive,
    Start,
    ToWorker,
)


class Runner:
    """Only the fake gives a `loop_thread`: it has no other thread for episodes. Nor has it a `failure_log`."""

    def __init__(
        self,
        write: Callable[[bytes], None],
        shared: memoryview,
        create: Callable[[BackendContext], Backend],
        loop_thread: LoopThread | None = None,
        failure_log: int | None = None,
    ) -> None:
        self.ready = False
        self.chores = Tasks(lambda failure: self._fail(failure.message))
        self.rows = RunningRows(write, shared, self.chores)
        self.locator = RowLocator(self.rows, shared, self.chores, self._send)
        self._write = write
        self._shared = shared
        self._create = create
        self._loop = asyncio.get_running_loop()
        self._backend: Any = None
        self._catalog = Catalog()
        self._halted = False
        self._progress = Progress("", "")
        self._listener: Listener | None = None
        self._episodes = EpisodeService(shared, self._send, self._fail, loop_thread, failure_log)

    def receive(self, message: ToWorker) -> None:
        match message:
            case Rows() if not self._halted:
                self.rows.add(message)
            case CancelRows(numbers):
                self.rows.cancel(numbers)
            case Locate():
                self.locator.locate(message)
            case Check():
                self.chores.spawn(self._check())
            case Revive(last_number):
                self.chores.spawn(self._revive(last_number))
            case Listen():
                self.chores.spawn(self._episodes.listen(self._backend))
            case OpenPort():
                self.chores.spawn(self._open_port())
            case Reviewed():
                self._episodes.take(message)
            case Start():
                self.chores.spawn(self._start(message))

    def abandon(self) -> None:
        """Drop all work, in silence: the worker's death is those rows' outcome, not the errors that this causes."""
        self._write = lambda data: None
        self.rows.abandon()
        self.chores.cancel()
        self._episodes.hang_up()
        if self._listener is not None:
            self._listener.close()

    async def close(self) -> None:
        self.abandon()
        await self.rows.wait_briefly()
        await self._episodes.end_all()
        if self._backend is not None:
            await self._backend.close()

    def _send(self, message: FromWorker) -> None:
        self._write(frame(message))

    def _fail(self, reason: object) -> None:
        """Have the actor end this worker, and so settle all its rows."""
        self._send(Failed("crashed", text_of(reason)))

    def _lose(self, reason: str, revivable: bool, by_rows: bool) -> None:
        """No row begins after this, so what the actor then reads of who has begun is final."""
        if not self._halted:
            self._send(Failed("crashed", text_of(reason), revivable and self.ready, by_rows))
            self._halted = True
            self._episodes.hang_up()
            self.rows.cancel_all()

    async def _revive(self, last_number: int) -> None:
        try:
            await self.rows.wait_briefly()
            self.rows.begin_anew(last_number)
            self._halted = False
            await self._episodes.end_all()
            await self._backend.revive()
            self._episodes.resume()
            self._send(Ready(self._catalog, bool(self._backend.serial)))
        except BaseException as error:
            if is_own_cancellation(error):
                raise
            self._send(start_failure(error))

    async def _open_port(self) -> None:
        if self._listener is not None:
            await self._listener.open_port()
        self._send(PortOpened())

    def _hold(self, seconds: float) -> None:
        self._shared[HELD_UNTIL] = int(min(self._loop.time() + seconds, 1e15) * 1000) if seconds else 0

    def _report_progress(self, phase: str, detail: str) -> None:
        if (progress := Progress(text_of(phase), text_of(detail))) != self._progress:
            self._progress = progress
            self._send(progress)

    async def _start(self, start: Start) -> None:
        assignment = start.assignment
        try:
            shard, peers = pickle.loads(assignment.shipment)
            self.rows.most_rows, self.rows.actor_number = shard.max_in_flight, start.actor_number
            for model in assignment.models if start.gateway_url else ():
                os.environ[url_variable(model.name)] = model_url(start.gateway_url, model.name)
            if assignment.postprocess is not None:
                self._report_progress("loading postprocess", "")
                self.rows.postprocess = pickle.loads(assignment.postprocess)
            self._listener = Listener(start.node_address, assignment.ports)
            self._episodes.secrets = (*assignment.secrets, *filter(None, start.gateway_url.split("/")[-1:]))
            config = shard.replica_config(assignment.replica, assignment.ports)
            if assignment.log_dir:  # A relative one would mean another place to each server.
                config["nemo_gym_log_dir"] = start.log_dir
            context = BackendContext(
                shard=shard,
                replica=assignment.replica,
                ports=assignment.ports,
                config=config,
                peers=peers,
                job_id=assignment.job_id,
                log_dir=Path(start.log_dir),
                node_address=start.node_address,
                cluster_address=start.cluster_address,
                progress=self._report_progress,
                announce=lambda catalog: self._send(Announced(catalog)),
                note=lambda line: self._send(Note(text_of(line))),
                fail=self._fail,
                hold=self._hold,
                gateway_url=start.gateway_url,
                add_models=lambda models, seconds: self._send(Models(tuple(models), seconds)),
                ticket=self.rows.ticket,
                refuse=lambda reason: self._send(Refusing(text_of(reason))),
                lose=self._lose,
                listen=self._listener.offer,
                count_vector_envs=functools.partial(self._shared.__setitem__, VECTOR_ENVS),
            )
            self._backend = self.rows.backend = self._create(context)
            catalog = self._catalog = await self._backend.start()
            self.ready = True
            self._send(Ready(catalog, bool(self._backend.serial)))
        except BaseException as error:
            if is_own_cancellation(error):
                raise
            self._send(start_failure(error))

    async def _check(self) -> None:
        try:
            await self._backend.check()
        except BaseException as error:
            if is_own_cancellation(error):
                raise
            failure = Failure.from_exception(error)
            self._fail(f"check() failed: {failure.type_name}: {failure.message}")
        else:
            self._send(Checked())
