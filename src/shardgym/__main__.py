"""`python -m shardgym`."""

from shardgym.cli.app import main

raise SystemExit(main())
