import os

import pytest

from shardgym.process import log_files, log_reading
from shardgym.process.log_files import LogFile


class Reader:
    def __init__(self, folder, tail=None):
        self.folder, self.tail, self.cursors = str(folder), tail, {}

    def read(self, to_the_end=False):
        text, has_more = b"", True
        while has_more:
            pieces, self.problems, has_more = log_reading.read_logs(
                [self.folder], self.cursors, self.tail, to_the_end
            )
            for path, data, cursor in pieces:
                text, self.cursors[path] = text + data, cursor
        return text


@pytest.fixture(autouse=True)
def small_sizes(monkeypatch):
    monkeypatch.setattr(log_files, "FILE_BYTES", 100)
    monkeypatch.setattr(log_reading, "MOST_BYTES", 32)
    monkeypatch.setattr(log_reading, "_BLOCK_BYTES", 7)


def lines(first, last):
    return b"".join(b"line %d\n" % n for n in range(first, last))


def test_each_line_comes_once_across_rotations(tmp_path):
    log, reader = LogFile(str(tmp_path / "worker.log")), Reader(tmp_path)
    for first in range(0, 90, 9):
        log.write(lines(first, first + 9))
        assert reader.read() == lines(first, first + 9)
    assert (
        Reader(tmp_path).read()
        == (tmp_path / "worker.log.1").read_bytes() + (tmp_path / "worker.log").read_bytes()
    )


@pytest.mark.parametrize("tail", [0, 1, 2, 3, 4, 5, 9])
def test_a_tail_reaches_into_the_older_file(tmp_path, tail):
    (tmp_path / "a.log.1").write_bytes(lines(0, 3))
    (tmp_path / "a.log").write_bytes(lines(3, 5))
    assert Reader(tmp_path, tail).read() == lines(max(5 - tail, 0), 5)


def test_half_a_line_waits_for_its_end_unless_it_is_huge(tmp_path):
    log, reader = LogFile(str(tmp_path / "a.log")), Reader(tmp_path)
    log.write(b"one\ntw")
    assert reader.read() == b"one\n"
    log.write(b"o\n" + b"x" * 40)
    assert reader.read() == b"two\n" + b"x" * 32
    assert reader.read(to_the_end=True) == b"x" * 8


def test_files_come_one_after_the_other_and_only_plain_logs_are_read(tmp_path):
    (tmp_path / "a.log").write_bytes(lines(0, 12))
    (tmp_path / "b.log").write_bytes(lines(12, 14))
    (tmp_path / "key.txt").write_text("secret\n")
    (tmp_path / "link.log").symlink_to("key.txt")
    os.mkfifo(tmp_path / "pipe.log")
    reader = Reader(tmp_path)
    assert reader.read() == lines(0, 14) and list(reader.problems) == [str(tmp_path / "link.log")]
    gone = Reader(tmp_path / "gone")
    assert gone.read() == b"" and "No such file" in gone.problems[gone.folder]
