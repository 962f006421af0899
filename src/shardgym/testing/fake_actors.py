"""The fake's actors. Calls are pickled both ways, and fail as they do on Ray."""

import asyncio
import pickle
from typing import Any

from shardgym.cluster.protocol import ActorSpec, ClusterError, Delay, MethodError, MethodTimeoutError, Site
from shardgym.shipping import dumps
from shardgym.testing.fake_link import Link
from shardgym.testing.fake_pool_worker import FakeParent
from shardgym.testing.fake_worker import FakeWorker
from shardgym.testing.virtual_time import Process


class FakeActor:
    def __init__(self, spec: ActorSpec) -> None:
        self.spec = spec
        self.node_id: str | None = None
        self.worker: FakeWorker | FakeParent | None = None
        self.process = Process()
        self.frozen = False
        self.link: Link | None = None  # None for one beside its caller.
        self.error: ClusterError | None = None
        self._loop = asyncio.get_running_loop()
        self._site: Site | None = None
        self._object: object = None
        self._transfers = 0
        self._arguments = dumps(spec.args)
        self._calls: dict[asyncio.Future[bytes], tuple[str, bytes]] = {}

    def begin(self, site: Site, link: Link | None) -> None:
        self._site, self.link = site, link
        self.node_id = site.node_id
        for reply in list(self._calls):
            self._dispatch(reply)

    async def call(self, method: str, args: tuple[Any, ...]) -> Any:
        if self.error is not None:
            raise type(self.error)(*self.error.args)
        reply: asyncio.Future[bytes] = self._loop.create_future()
        self._calls[reply] = (method, dumps(args))
        try:
            if self._site is not None:
                self._dispatch(reply)
            return pickle.loads(await reply)
        finally:
            del self._calls[reply]

    def _dispatch(self, reply: asyncio.Future[bytes]) -> None:
        if self.process.alive and not self.frozen:
            self.process.context.copy().run(self._loop.create_task, self._execute(reply, *self._calls[reply]))

    async def _execute(self, reply: asyncio.Future[bytes], method: str, arguments: bytes) -> None:
        answer: bytes | ClusterError
        await self._carry(len(arguments))
        try:
            if self._object is None:
                self._object = self.spec.factory(self._site, *pickle.loads(self._arguments))
            answer = dumps(await getattr(self._object, method)(*pickle.loads(arguments)))
        except Exception as error:
            kind = MethodTimeoutError if isinstance(error, TimeoutError) else MethodError
            answer = kind(f"{type(error).__name__}: {error}")
        await self._carry(len(answer) if isinstance(answer, bytes) else 0)
        if reply.done() or self.frozen or not self.process.alive:
            return
        if isinstance(answer, bytes):
            reply.set_result(answer)
        else:
            reply.set_exception(answer)

    async def _carry(self, size_bytes: int) -> None:
        if self.link is not None and not self.link.is_perfect:
            self._transfers += 1
            try:
                await self.link.carry(size_bytes)
            finally:
                self._transfers -= 1

    def delay(self) -> Delay | None:
        if self.link is not None and self.link.is_cut:
            return "cut"
        return "transfer" if self._transfers and not self.frozen else None

    def halt(self) -> None:
        """End the actor's processes, without telling anyone."""
        self.process.kill()
        self._object = None
        if self.worker is not None:
            self.worker.kill()

    def fail_calls(self, error: ClusterError) -> None:
        for reply in self._calls:
            if not reply.done():
                reply.set_exception(type(error)(*error.args))

    def kill(self, error: ClusterError) -> None:
        """From afar. It counts as dead at once, but runs on while its node is cut off."""
        if self.link is None or not self.link.is_cut:
            self.die(error)
        else:
            self.error = self.error or error
            self.fail_calls(self.error)

    def die(self, error: ClusterError) -> None:
        self.halt()
        self.error = self.error or error
        self.fail_calls(self.error)
