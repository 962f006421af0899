"""What a replica's start-up waits for beside its backend: gated services, and the models' endpoints."""

from collections.abc import Awaitable, Callable

from shardgym.backends.base import StartError
from shardgym.runtime.tasks import Tasks
from shardgym.shards.messages import Death


class StartupWaits:
    """True while any is open. `on_change()` follows a new complaint, and `on_passed()` the end of a wait.

    `on_failed(phase, death)` follows one that failed, which ends them all.
    """

    def __init__(
        self,
        tasks: Tasks,
        on_change: Callable[[], None],
        on_passed: Callable[[], None],
        on_failed: Callable[[str, Death], None],
    ) -> None:
        self._tasks = tasks
        self._on_change = on_change
        self._on_passed = on_passed
        self._on_failed = on_failed
        self._complaints: dict[str, str] = {}

    def __bool__(self) -> bool:
        return bool(self._complaints)

    def add(self, what: str, wait: Callable[[Callable[[str], None]], Awaitable[None]]) -> None:
        """`wait` is given a function to tell its complaints to."""

        def on_waiting(complaints: str) -> None:
            if complaints != self._complaints[what]:
                self._complaints[what] = complaints
                self._on_change()

        async def see_through() -> None:
            try:
                await wait(on_waiting)
            except Exception as error:
                self._complaints = {}
                text = str(error) if isinstance(error, StartError | TimeoutError) else repr(error)
                death = Death(text, "timeout" if isinstance(error, TimeoutError) else "error")
                self._on_failed(f"waiting for {what}", death)
            else:
                del self._complaints[what]
                self._on_passed()
                self._on_change()

        self._complaints[what] = "not asked yet"
        self._tasks.spawn(see_through())

    def describe(self, phase: str, detail: str, backend_ready: bool) -> tuple[str, str]:
        """The backend's phase and detail, with these waits told too."""
        for what, complaints in self._complaints.items():
            if backend_ready and phase == "serving":
                phase, detail = f"waiting for {what}", complaints
            else:
                detail = f"{detail}{'; ' * bool(detail)}also waiting for {what}: {complaints}"
        return phase, detail
