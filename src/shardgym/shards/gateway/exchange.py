"""One request on its way through the gateway: held, sent, moved and repeated until an answer stands."""

import asyncio
from dataclasses import dataclass, field

from shardgym.backends.models import POLICY
from shardgym.shards.gateway.client import Answer, Call, Client, PausedError
from shardgym.shards.gateway.setbacks import CONNECT_SECONDS, SERVED_SECONDS, Patience, Setback, setback_of
from shardgym.shards.gateway.upstream import Url


@dataclass(eq=False)
class Exchange:
    """`url` is where its conversation has been, and then where it went itself.

    `place` counts its row's requests, if it names a row. It is `judging` if its answer goes into the reward.
    """

    client: Client
    call: Call
    url: Url | None
    began: float
    judging: bool
    place: int = 0
    patience: Patience | None = None
    _tried: set[Url] = field(default_factory=set)
    _moved: bool = False
    _setback: Setback | None = None
    _held_up_until: float = 0.0

    @property
    def held_up_by(self) -> Setback | None:
        """The last setback, unless an attempt since has lasted long enough to be a generation."""
        return self._setback if asyncio.get_running_loop().time() < self._held_up_until else None

    @property
    def model(self) -> str:
        """The words for whom it asks."""
        model = self.client.upstream.model
        if self.judging or not (model.is_gyms or model.name == POLICY):  # The policy may serve as one.
            return f"the judge {model.name}"
        return "the policy" if model.is_policy else f"the model {model.name}"

    @property
    def request(self) -> str:
        """Its method and URL, without the query, which may hold a key."""
        path = self.call.path if self.url is None else self.url.resolve(self.call.path)
        return f"{self.call.method} {path.partition('?')[0]}"

    def describe(self) -> str:
        """A sentence for the timeout of its row."""
        seconds = asyncio.get_running_loop().time() - self.began
        which = f"its model request {self.place}, " * bool(self.place)
        return f"It had waited {seconds:.1f} s for {self.model}, at {which}{self.request}."

    async def run(self) -> Answer | Setback:
        """An answer of any status, or the setback at which patience ran out."""
        upstream, clock = self.client.upstream, asyncio.get_running_loop().time
        while True:
            while upstream.paused:
                await upstream.await_change(None)
            began = clock()
            answer, setback = await self._attempt()
            if answer is not None and setback is None:
                return answer
            if setback is None or upstream.paused:  # What fails during a pause is the pause's doing.
                self._start_afresh()
            else:
                took = clock() - began
                self.patience = self.patience or Patience(upstream.patience_seconds())
                if self.url is not None:
                    upstream.note_setback(self.url, setback, took)
                    self._tried.add(self.url)
                wait = self.patience.after(setback, took, upstream.has_other(self._tried))
                if wait is None:
                    return answer if answer is not None and setback.kind == "flaky" else setback
                showing = CONNECT_SECONDS if setback.kind == "unreachable" else SERVED_SECONDS
                self._setback, self._held_up_until = setback, clock() + wait + showing
                if wait and await upstream.await_change(wait):
                    self._start_afresh()
            upstream.repeats += 1

    def _start_afresh(self) -> None:
        self.patience = self._setback = None
        self._tried.clear()

    async def _attempt(self) -> tuple[Answer | None, Setback | None]:
        """Neither, if the attempt was called off."""
        upstream = self.client.upstream
        url = self.url = upstream.pick(self.url, self._tried)
        if url is None:
            where = upstream.model.url_file or "base_urls or set_policy"
            return None, Setback("unreachable", "any URL", f"none is given by {where}")
        if not url.attempts:
            url.heard_at = asyncio.get_running_loop().time()
        try:
            async with asyncio.timeout(None) as attempt:
                # Only once: two URLs that are merely slow would hand a request back and forth.
                url.attempts[attempt] = not self._moved
                try:
                    answer = await self.client.send(url, self.call)
                finally:
                    del url.attempts[attempt]
        except (TimeoutError, PausedError):
            self._moved |= url.silent
            return None, None
        if isinstance(answer, Setback):
            return None, answer
        setback = setback_of(url.address, self.call.path, answer.status, answer.headers, answer.body)
        if setback is None:
            upstream.note_answer(url)
        elif answer.rest is not None:
            answer.rest.close()
        return answer, setback
