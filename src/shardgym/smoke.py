"""`python -m shardgym.smoke`, which is `shardgym smoke`."""

import sys

from shardgym.cli.app import main

if __name__ == "__main__":
    raise SystemExit(main(["smoke", *sys.argv[1:]]))
