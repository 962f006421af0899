"""OpenEnv environments of each shape. Only a worker, or a test that needs OpenEnv's slow import, loads this."""

import asyncio
import os
import threading
import time

os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"

from fastmcp import FastMCP
from openenv.core.env_server import Action, Environment, MCPEnvironment, Observation, State, mcp_environment

mcp_environment.MCP_TOOL_CALL_TIMEOUT = 0.01  # OpenEnv's own limit must play no part.


class Add(Action):
    amount: int = 0
    reward: float | None = 1.0
    sleep: float = 0.0


class Total(Observation):
    total: int


class Adder(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self, goal=10):
        super().__init__()
        self.goal, self.total, self.steps = goal, 0, 0

    def reset(self, seed=None, episode_id=None):
        self.total = seed or 0
        return Total(total=self.total, metadata={"id": episode_id})

    def step(self, action: Add, timeout_s=None, **kwargs):
        time.sleep(action.sleep)
        return self.add(action)

    def add(self, action):
        self.total += action.amount
        self.steps += 1
        info = {"main": threading.current_thread() is threading.main_thread()}
        return Total(total=self.total, reward=action.reward, done=self.total >= self.goal, metadata=info)

    @property
    def state(self):
        return State(step_count=self.steps)


class AsyncAdder(Adder):
    async def reset_async(self, seed=None, episode_id=None):
        return self.reset(seed, episode_id)

    async def step_async(self, action, timeout_s=None, **kwargs):
        await asyncio.sleep(action.sleep)
        return self.add(action)


class Alone(Adder):
    SUPPORTS_CONCURRENT_SESSIONS = False


class OneThread(Adder):
    REQUIRES_SINGLE_THREAD_EXECUTOR = True


class Unnamed(Adder):
    def step(self, action, timeout_s=None, **kwargs):
        return self.add(action)


class Generic(Unnamed, Environment[Add, Total, State]):
    pass


class Notebook(MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self):
        server, self.notes = FastMCP("notebook"), []

        @server.tool
        def write(text: str) -> int:
            if not text:
                raise ValueError("there is nothing to write")
            self.notes.append(text)
            return len(self.notes)

        @server.tool
        async def verify(seconds: float) -> str:
            await asyncio.sleep(seconds)
            return "a tool like any other"

        super().__init__(server)

    def reset(self, seed=None, episode_id=None, **kwargs):
        self.notes[:] = kwargs.get("notes", [])
        return Observation()

    def _step_impl(self, action, timeout_s=None, **kwargs):
        return Observation(reward=float(len(self.notes)), done=True)

    @property
    def state(self):
        return State(step_count=len(self.notes))
