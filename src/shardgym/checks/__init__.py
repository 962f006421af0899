"""The checks that run before a job starts, and what a check of your own is written with."""

from shardgym.checks.job import Job
from shardgym.checks.nodes import NodeGroup
from shardgym.checks.registry import register_check, unregister_check
from shardgym.checks.report import CheckResult, Finding, Report, fatal, passed, skipped, warn
from shardgym.checks.trainer.tool_parsers import register_tool_parser

__all__ = [
    "CheckResult",
    "Finding",
    "Job",
    "NodeGroup",
    "Report",
    "fatal",
    "passed",
    "register_check",
    "register_tool_parser",
    "skipped",
    "unregister_check",
    "warn",
]
