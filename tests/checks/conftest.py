from types import SimpleNamespace

import pytest

from shardgym.cli.app import main
from tests.recipes.conftest import write  # noqa: F401


@pytest.fixture
def cli(capsys):
    """Run a command in this process."""

    def run(*arguments):
        code = main(list(map(str, arguments)))
        out, err = capsys.readouterr()
        return SimpleNamespace(code=code, out=out, err=err)

    return run
