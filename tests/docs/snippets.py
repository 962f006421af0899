"""The fenced blocks of the README and the docs, and a shell in which to run them."""

import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


class Snippet(NamedTuple):
    """`name` is the page, the language, and the block's position among those in that language."""

    name: str
    language: str
    text: str

    @property
    def file_name(self):
        """For a block that begins with a comment such as `# job.yaml`."""
        return (found := re.match(r"# ([\w.]+\.yaml)\n", self.text)) and found[1]


def _read():
    for page in PAGES:
        blocks = re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)
        for position, (language, text) in enumerate(blocks):
            number = sum(earlier == language for earlier, _ in blocks[: position + 1])
            yield Snippet(f"{page.stem}-{language}-{number}", language, text)


SNIPPETS = {snippet.name: snippet for snippet in _read()}
PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])


def write_files(folder):
    for snippet in SNIPPETS.values():
        if snippet.file_name:
            (folder / snippet.file_name).write_text(snippet.text)


def bash(script, folder, **env):
    """What the script prints. Every command in it must succeed."""
    done = subprocess.run(
        ["bash", "-eo", "pipefail", "-c", script],
        cwd=folder,
        env={**os.environ, "PATH": PATH, **env},
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
