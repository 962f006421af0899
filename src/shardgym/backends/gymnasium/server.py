"""The worker's end of the sockets of vector envs. Envs run on the worker's main thread, as rows do."""

import asyncio
import contextlib
import logging
import pickle
import socket
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, cast

from shardgym.backends.base import BackendContext
from shardgym.backends.blocking import outside_loop
from shardgym.backends.gymnasium.env_slice import Env, EnvSlice, close_all
from shardgym.backends.gymnasium.wire import Order, Raised
from shardgym.backends.wire import Endpoint, Inbox, packet
from shardgym.outcome import Failure
from shardgym.redaction import find_secrets, redact
from shardgym.shipping import dumps

logger = logging.getLogger(__name__)


@dataclass
class _Session:
    """One vector env's slice. It ends with its connection, unless another has taken it over."""

    name: str
    envs: EnvSlice
    connection: "_Connection"


class SliceServer:
    def __init__(self, context: BackendContext, make: Callable[[], Env]) -> None:
        self._context = context
        self._make = make
        self._secrets = find_secrets(context.shard.options)
        self._sessions: dict[str, _Session] = {}
        self.connections: set[_Connection] = set()
        self._tasks: set[asyncio.Task[Any]] = set()

    async def listen(self) -> Endpoint:
        """Raises `StartError` if there is no port."""
        endpoint = await self._context.listen(self._adopt, is_open=False)
        self._life = asyncio.create_task(asyncio.Event().wait())
        self._life.add_done_callback(lambda _: self._hang_up())
        return endpoint

    def _adopt(self, own: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        self._tasks.add(
            task := loop.create_task(loop.connect_accepted_socket(lambda: _Connection(self), own))
        )
        task.add_done_callback(self._tasks.discard)

    @property
    def is_alive(self) -> bool:
        """A fake cluster kills a worker by cancelling its tasks, so the sockets are tied to one."""
        return not self._life.cancelling()

    def _hang_up(self) -> None:
        for connection in list(self.connections):
            connection.abort()

    def stop(self) -> None:
        self._life.cancel()

    def close(self) -> None:
        """Close every slice."""
        sessions, self._sessions = self._sessions, {}
        close_all([session.envs for session in sessions.values()])

    def forget(self, connection: "_Connection") -> None:
        self.connections.discard(connection)
        session = connection.session
        if session is not None and session.connection is connection and self.is_alive:
            try:
                with self._blocking(connection.seconds):
                    self._end(session)
            except Exception:
                logger.exception("An env of a vector env that has gone failed to close")

    def answer(self, connection: "_Connection", body: memoryview) -> bytes:
        with self._blocking(connection.seconds):
            try:
                if connection.session is not None:
                    connection.session.envs.current = None
                return dumps(self._obey(connection, *pickle.loads(body)))
            except BaseException as error:
                session = connection.session
                return dumps(self._raised(error, None if session is None else session.envs.current))

    def _obey(self, connection: "_Connection", request: str, *args: Any) -> Any:
        if request == "open":
            return self._open(connection, *args)
        session = cast(_Session, connection.session)
        return self._end(session) if request == "close" else getattr(session.envs, request)(*args)

    def _open(self, connection: "_Connection", name: str, order: Order) -> Any:
        if session := self._sessions.get(name):
            # Its caller was interrupted. Whatever is left on the old connection must never run.
            session.connection.abort()
            session.connection, connection.session = connection, session
        else:
            session = connection.session = self._sessions[name] = _Session(name, EnvSlice(order), connection)
            self._context.count_vector_envs(len(self._sessions))
            try:
                session.envs.fill(order, self._make)
            except BaseException:
                with contextlib.suppress(Exception):
                    self._end(session)
                raise
        return session.envs.describe()

    def _end(self, session: _Session) -> None:
        if self._sessions.get(session.name) is session:
            del self._sessions[session.name]
        try:
            session.envs.close()
        finally:
            self._context.count_vector_envs(len(self._sessions))

    @contextlib.contextmanager
    def _blocking(self, seconds: float) -> Iterator[None]:
        self._context.hold(seconds)
        try:
            with outside_loop():
                yield
        finally:
            self._context.hold(0)

    def _raised(self, error: BaseException, env_index: int | None) -> Raised:
        failure = Failure.from_exception(error)
        clean = replace(
            failure,
            message=redact(failure.message, self._secrets),
            traceback=redact(failure.traceback or "", self._secrets),
        )
        pickled = None
        if isinstance(error, Exception) and clean == failure:
            with contextlib.suppress(Exception):
                pickled = dumps(error)
        context = self._context
        return Raised(replace(clean, shard=context.shard.name, replica=context.replica), env_index, pickled)


class _Connection(asyncio.BufferedProtocol):
    def __init__(self, server: SliceServer) -> None:
        self.inbox = Inbox(trusted=True)
        self.session: _Session | None = None
        self.seconds = 0.0
        self._server = server

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._server.connections.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._server.forget(self)

    def abort(self) -> None:
        self._transport.abort()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self.inbox.space()

    def buffer_updated(self, nbytes: int) -> None:
        if (message := self.inbox.advance(nbytes)) is not None and self._server.is_alive:
            body, self.seconds = message
            reply = self._server.answer(self, body)
            if self._server.is_alive:
                self._transport.write(packet(reply))
