"""Which servers are called from off their host: by another server's Ray task, sandbox or container.

This reads source, and imports none. In doubt a server is so called, as a sandbox that cannot reach its model
may score 0 without a sign, while a server that is opened in vain still wants its key.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from shardgym.backends.nemo_gym import ray_use
from shardgym.backends.nemo_gym.inventory import Reference, Server

_WORKS_ELSEWHERE = re.compile(
    r"\.remote\(|\bray\.remote\b|\bnemo_gym\.sandbox\b|from nemo_gym import .*\bsandbox\b"
    r"|\b(import|from) (docker|kubernetes|modal|e2b|daytona)\b"
    r"|[\"'](docker|podman|apptainer|singularity|enroot|kubectl|srun|ssh)[\"' ]"
)
_TAKES_ADDRESS = re.compile(
    r"\b(get_server_url|sandbox_server_url|_build_server_base_url|_resolve_base_url|resolve_model_base_url)\("
    r"|\[[\"']host[\"']\]|\.get\([\"']host[\"']|\.host\}"
)
_NOT_SERVED = ("tests", "scripts", "data")

# What follows was read in NeMo Gym 0.7. These show one of the signs, and make every call on their own host.
_CALL_FROM_HERE = frozenset(
    {
        *(
            f"responses_api_agents/{name}"
            for name in (
                "claude_code_agent",
                "cline_agent",
                "codex_agent",
                "haystack_agent",
                "kilocode_agent",
                "nemo_fabric_agent",
                "openclaw_agent",
                "opencode_agent",
                "pi_agent",
                "prime_agent",
                "simple_strands_agent",
                "tau2",
                "terminus_2_agent",
                "terminus_2_sandboxed_agent",
                "vcqa_agent",
                "verifiers_agent",
            )
        ),
        *(
            f"resources_servers/{name}"
            for name in ("browsecomp_advanced_harness", "gdpval", "verifif", "xstest")
        ),
        "environment_servers/single_agent_turn",
    }
)
# These send their models' and `tool_servers`' URLs away, and call their `resources_server` themselves.
_VERIFY_FROM_HERE = frozenset(
    f"responses_api_agents/{name}"
    for name in (
        "anyswe_agent",
        "anyterminal_agent",
        "cvdp_agent",
        "harbor_agent",
        "harness_agent",
        "harness_exa_search",
        "hermes_agent",
        "hermes_sandboxed_agent",
        "mini_swe_agent",
        "mini_swe_agent_2",
        "miniswe_sandboxed_agent",
        "opencode_sandboxed_agent",
        "pi_sandboxed_agent",
        "pinchbench",
        "stirrup_agent",
        "swe_agents",
        "vibench_agent",
    )
)


def remote_callers(
    servers: Mapping[str, Server], settings: Mapping[str, str], roots: Sequence[Path]
) -> dict[str, tuple[str, ...]]:
    """Each server that is called from off its host, with the servers whose work does that.

    `settings` has each server's part of the config, as it is written.
    """
    sources = {name: _source(server, roots) for name, server in servers.items()}
    away = {
        name for name, text in sources.items() if _WORKS_ELSEWHERE.search(text) or _TAKES_ADDRESS.search(text)
    }
    found: dict[str, dict[str, None]] = {}
    for server in servers.values():
        # An environment server passes its resources server's URL on to its agent, as a tool access.
        users = [
            ref.name for ref in server.references if ref.name in away and "tool_access" in sources[ref.name]
        ]
        for reference in server.references:
            if server.name in away and not _is_kept_here(server, reference):
                found.setdefault(reference.name, {})[server.name] = None
            elif users and reference.type == "resources_servers":
                found.setdefault(reference.name, {}).update(dict.fromkeys(users))
    # A model may also be named by a plain text, or by an interpolation of its host and port.
    for model in (name for name, server in servers.items() if server.is_model):
        naming = re.compile(rf"[\"'{{]{re.escape(model)}[\"'.]")
        for name in sorted(away):
            if naming.search(settings[name]) or (
                not servers[name].references and naming.search(sources[name])
            ):
                found.setdefault(model, {})[name] = None
    return {name: tuple(callers) for name, callers in found.items() if name in servers}


def _is_kept_here(server: Server, reference: Reference) -> bool:
    return (
        reference.field == "resources_server"
        and f"{server.type}/{server.implementation}" in _VERIFY_FROM_HERE
    )


def _source(server: Server, roots: Sequence[Path]) -> str:
    """Its own, and that of the servers which it builds on. A model server calls from its own process."""
    if server.folder is None or server.is_model:
        return ""
    folder = Path(server.folder)
    files = [] if _was_read(folder) else list(dict.fromkeys([folder / server.entrypoint, *_modules(folder)]))
    texts = []
    for file in files:
        texts.append(text := file.read_text(errors="replace"))
        files += [
            base
            for base in dict.fromkeys(ray_use.imported_servers(text, roots))
            if base not in files and not any(map(_was_read, base.parents))
        ]
    return "\n".join(texts)


def _was_read(folder: Path) -> bool:
    return "/".join(folder.parts[-2:]) in _CALL_FROM_HERE or folder.parent.name == "responses_api_models"


def _modules(folder: Path) -> Iterator[Path]:
    """No deeper: a server may keep a venv, or whole checkouts, in its folder."""
    for file in (*folder.glob("*.py"), *folder.glob("[!.]*/*.py")):
        if file.parent.name not in _NOT_SERVED and file.is_file():
            yield file
