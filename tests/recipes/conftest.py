import textwrap

import pytest


@pytest.fixture
def write(tmp_path):
    """Write a file under `tmp_path`, from indented text or from bytes, and return its path."""

    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).encode())
        return path

    return write
