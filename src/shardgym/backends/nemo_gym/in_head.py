"""Gym's head server, with two more routes: what Gym's collector does to the captures of each row.

This runs in Gym's interpreter, which may lack our packages.
"""

import asyncio
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import orjson
from fastapi import FastAPI, Request, Response
from nemo_gym.global_config import get_global_config_dict
from nemo_gym.server_utils import HeadServer

from shardgym.backends.nemo_gym import patches
from shardgym.backends.nemo_gym.inventory import CLEAR_PATH, FINISH_PATH


class _Captures:
    def __init__(self) -> None:
        from nemo_gym import base_responses_api_model, token_id_capture

        config = self._config = get_global_config_dict()
        self._call_dirs = base_responses_api_model.model_call_capture_dirs_from_config(config)
        self._token_dirs = token_id_capture.token_id_capture_dirs_from_config(config)
        rebuilds = token_id_capture.TokenIdCaptureConfig.model_validate(
            config
        ).token_id_capture.rebuild_response
        self._store = (
            token_id_capture.TokenCaptureStore(self._token_dirs[0]) if self._token_dirs and rebuilds else None
        )

    def clear(self, row: Mapping[str, Any]) -> None:
        """Stores append, so what an earlier run left under the same id would be taken for this one's."""
        from nemo_gym import base_responses_api_model, token_id_capture

        base_responses_api_model.clear_model_call_captures_for_rollouts([row], self._call_dirs)
        token_id_capture.clear_token_captures_for_rollouts([row], self._token_dirs)

    async def finish(
        self, row: dict[str, Any], result: dict[str, Any], agent: str | None, seconds: float
    ) -> None:
        from nemo_gym.rollout_correlation import maybe_rollout_id_from_run_body
        from nemo_gym.token_id_capture import config, delivery

        if self._call_dirs:
            await asyncio.to_thread(patches.attach_observations, row, result, self._call_dirs, seconds)
        if config.token_id_capture_enabled_for_agent(self._config, agent):
            built = await delivery.finalize_rollout_token_capture(result, self._store)
            await delivery.retire_rollout_token_capture(
                maybe_rollout_id_from_run_body(result), self._store, built
            )


_captures = functools.cache(_Captures)


async def _clear(request: Request) -> Response:
    try:
        await asyncio.to_thread(_captures().clear, orjson.loads(await request.body()))
    except (ValueError, OSError) as error:
        return Response(str(error), 422)
    return Response(b"null")


async def _finish(request: Request) -> Response:
    given = orjson.loads(await request.body())
    await _captures().finish(**given)
    return Response(orjson.dumps(given["result"]))


class _Head(HeadServer):  # type: ignore[misc]
    def setup_webserver(self) -> FastAPI:
        app: FastAPI = super().setup_webserver()
        app.add_route(CLEAR_PATH, _clear, ["POST"])
        app.add_route(FINISH_PATH, _finish, ["POST"])
        return app


def serve(instances: Sequence[Mapping[str, Any]]) -> None:
    patches.guard_port()
    _, thread, head = _Head.run_webserver()
    head.set_server_instances(list(instances))
    head.mark_ready()
    thread.join()
    raise SystemExit(1)
