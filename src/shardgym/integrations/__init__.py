"""Adapters for trainers: `trl`, `verl` and `nemo_rl`. Importing this package imports none of them."""

from shardgym.integrations.masking import with_peers_mean
from shardgym.integrations.tokens import TokenError, Tokens, tokens_of

__all__ = ["TokenError", "Tokens", "tokens_of", "with_peers_mean"]
