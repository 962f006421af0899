"""The settings of Gym's rollout collector. This runs in Gym's interpreter, as `resolving.py` does."""

from collections.abc import Mapping
from typing import Any

from nemo_gym import global_config
from omegaconf import DictConfig, OmegaConf

from shardgym.backends.nemo_gym.inventory import Collector, Route, Server
from shardgym.config.budget import AS_SECONDS, SERVERS_KEY, is_no_number

APPLIED = (
    "agent_map",
    "agent_name",
    "environment_server_routes",
    "responses_create_params",
    "disable_aggregation",
)
_REPEAT = "Pass repeats= to run_groups, or --repeats to `shardgym run`."
_CHOOSE = "Choose and order the rows yourself."
_OUTPUT = "shardgym yields an outcome for each row, and never counts a failure as 0. Remove it."
_AT_ONCE = "Set max_in_flight instead."
_RETRY = "Pass retries= instead."
#: The rest, each with the value at which it does nothing, and what to do instead.
IGNORED: dict[str, tuple[Any, str]] = {
    "fan_out": (None, "Give a copy of the row for each agent."),
    "num_repeats": (1, _REPEAT),
    "interleave_repeats": (False, _REPEAT),
    "num_repeats_add_seed": (False, "Put a seed in each row's metadata.extra_body."),
    "prompt_config": (None, "Build each row's responses_create_params.input beforehand."),
    "skills": (None, "Put skills_ref in each row."),
    "environment_routing_mode": ("agent", "Rows go by their agent, task_source or taskset, or by route=."),
    "environment_server_name": (None, "Pass it as route=."),
    "rollout_collection_driver": (None, "Run that driver with Gym itself."),
    **dict.fromkeys(("num_samples_in_parallel", "max_resident_rollout_tasks"), (None, _AT_ONCE)),
    "limit": (None, "Choose the rows yourself, or pass --limit to `shardgym run`."),
    "input_jsonl_fpath": (None, "Read the rows yourself, or pass --data to `shardgym run`."),
    "resume_from_cache": (False, "Choose the rows yourself, or pass --resume to `shardgym run`."),
    **dict.fromkeys(("dispatch_budget_s", "drain_margin_s"), (None, _CHOOSE)),
    "dispatch_longest_first": (False, _CHOOSE),
    **dict.fromkeys(("retry_terminal_timeouts", "retry_invalid_judge_responses"), (False, _RETRY)),
    **dict.fromkeys(
        (
            "output_jsonl_fpath",
            "count_failure_classes_as_zero",
            "health_check_workers",
            "health_check_ignored_checks",
        ),
        (None, _OUTPUT),
    ),
    **dict.fromkeys(("require_complete", "count_missing_rollouts_as_zero"), (False, _OUTPUT)),
    "upload_rollouts": (False, "shardgym uploads nothing. Remove it."),
    "token_id_capture.max_mask_fraction": (None, "Count the masked outcomes, and stop the run yourself."),
}
#: Each of their values is either how shardgym works anyway, or bears on no row's result.
HARMLESS = (
    "retain_results_in_memory",
    "disable_health_check",
    "route_failures_to_sidecar",
)


def _plain(parsed: DictConfig, key: str) -> Any:
    value = OmegaConf.select(parsed, key, throw_on_resolution_failure=False)
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value


def read_collector(parsed: DictConfig, servers: Mapping[str, Server], fronts: Mapping[str, str]) -> Collector:
    ignored = {
        key: remedy
        for key, (idle, remedy) in IGNORED.items()
        if _plain(parsed, key) not in (None, idle, [], {})
    }
    if is_no_number(_plain(parsed, SERVERS_KEY)):
        ignored[SERVERS_KEY] = AS_SECONDS
    rebuilds = _rebuilds_tokens(parsed)
    if rebuilds is None:
        ignored["token_id_capture.rebuild_response"] = "It needs token_id_capture.dir, and no sink."
    allowed = (
        {}
        if global_config.pairing_override_enabled(parsed)
        else {
            name: tuple(kinds)
            for name in servers
            if (kinds := global_config.allowed_agents_for(parsed, name))
        }
    )
    observes = bool(parsed.get("observability_enabled"))
    return Collector(
        settings={key: _plain(parsed, key) for key in ("agent_map", "agent_name")},
        create_params=_plain(parsed, "responses_create_params") or {},
        allowed_agents=allowed,
        routes={route: _route(parsed, servers, servers[route], observes) for route in fronts},
        ignored=ignored,
    )


def _rebuilds_tokens(parsed: DictConfig) -> bool | None:
    """None if that is asked for, and there is no folder to read them from."""
    if (
        not _plain(parsed, "token_id_capture.enabled")
        or _plain(parsed, "token_id_capture.rebuild_response") is False
    ):
        return False
    from nemo_gym.token_id_capture import token_id_capture_dirs_from_config

    return bool(token_id_capture_dirs_from_config(parsed)) or None


def _route(parsed: DictConfig, servers: Mapping[str, Server], server: Server, observes: bool) -> Route:
    def node(one: Server) -> Any:
        return parsed[one.name][one.type][one.implementation]

    if server.type == "environment_servers":
        front, agent = server, servers.get(global_config.environment_server_attributed_agent(node(server)))
    else:
        before = (one for one in servers.values() if one.type == "environment_servers")
        front, agent = (
            next((one for one in before if any(r.name == server.name for r in one.references)), server),
            server,
        )
    users = [server] if agent is None else [server, agent]
    named = (ref.name for user in users for ref in user.references if ref.field == "resources_server")
    verifiers = tuple(name for name in dict.fromkeys(named) if name in servers)
    models = (ref.name for ref in (agent.references if agent else ()) if ref.field == "model_server")
    captures = observes
    if _plain(parsed, "token_id_capture.enabled"):
        from nemo_gym.token_id_capture.config import token_id_capture_enabled_for_agent

        captures |= token_id_capture_enabled_for_agent(parsed, agent and agent.name)
    return Route(
        agent=agent.name if agent else None,
        agent_kind=agent.implementation if agent else None,
        verifiers=verifiers,
        environment=(front.name, front.implementation) if front is not agent else None,
        cohort=max(
            (int(node(servers[name]).get("num_rollouts_per_prompt") or 1) for name in verifiers), default=1
        ),
        captures=captures,
        parses_reasoning=any(
            node(servers[name]).get("uses_reasoning_parser") for name in models if name in servers
        ),
    )
