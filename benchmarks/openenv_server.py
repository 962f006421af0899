"""OpenEnv classes that do nothing, and OpenEnv's own server for one of them: `CLASS PORT`."""

import os
import sys
from typing import Any

os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app


class Move(Action):
    by: int


class Place(Observation):
    place: int


class Walk(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed: int | None = None, episode_id: str | None = None, **kwargs: Any) -> Place:
        self.place = 0
        return Place(place=0)

    def step(self, action: Move, timeout_s: float | None = None, **kwargs: Any) -> Place:
        self.place += action.by
        return Place(place=self.place, reward=1.0)

    @property
    def state(self) -> State:
        return State()


class AsyncWalk(Walk):
    async def reset_async(
        self, seed: int | None = None, episode_id: str | None = None, **kwargs: Any
    ) -> Place:
        return self.reset()

    async def step_async(self, action: Move, timeout_s: float | None = None, **kwargs: Any) -> Place:
        return self.step(action)


if __name__ == "__main__":
    app = create_fastapi_app(globals()[sys.argv[1]], Move, Place, max_concurrent_envs=10_000)
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[2]), log_level="critical", ws_ping_interval=None)
