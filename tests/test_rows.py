import gzip
import json

import pytest

import shardgym as sg
from shardgym import rows as reader

ROWS = [{"n": 1, "text": "é\u2028]"}, {"n": 2, "nested": [{"a": None}]}, {"long": "x" * 200_000}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def read(tmp_path, data):
    (tmp_path / "rows").write_bytes(data)
    return list(reader.read_rows(tmp_path / "rows"))


@pytest.mark.parametrize(
    "data",
    [
        LINES.encode(),
        LINES.rstrip().encode(),
        LINES.encode("utf-8-sig"),
        LINES.encode("utf-16"),
        LINES.replace("\n", "\r\n").encode(),
        LINES.replace("\n", "\r").encode(),
        ("\n \n" + LINES.replace("\n", "\n\t\n\ufeff")).encode(),
        gzip.compress(LINES.encode("utf-8-sig")),
        json.dumps(ROWS).encode(),
        gzip.compress(b"\n" + json.dumps(ROWS, indent=2).encode()),
    ],
    ids=range(10),
)
def test_every_spelling_reads_like_a_clean_file(tmp_path, data):
    assert [row for _, row in read(tmp_path, data)] == ROWS


@pytest.mark.parametrize(
    ("data", "text"),
    [
        (b'{}\n\n{"a": \n{}\n', "line 3: not valid JSON"),
        (b"{}\n[1]\n", "line 2: a row must be a JSON object"),
        (b'{}\n{"a": "\xe9"}\n', "line 2: holds bytes that are not UTF-8"),
        (b'[\n{},\n{"a": nope},\n{}, {}, {}, {}, {}\n]', "line 3: not valid JSON"),
        (b"[\n{},\n{}", "line 3: the array needs"),
        (b"[{}]\n[{}]", "line 2: there is more"),
        (b"[" * 100_000, "line 1"),
        (gzip.compress(LINES.encode())[:-20], "damaged or cut short"),
    ],
    ids=range(8),
)
def test_a_broken_line_is_named(tmp_path, data, text):
    with pytest.raises(sg.ShardConfigError, match=text):
        read(tmp_path, data)


@pytest.mark.parametrize("start", [b'{}\n{"a": "', b'[{},\n{"a": "'])
def test_a_huge_row_is_refused_without_reading_it_all(tmp_path, monkeypatch, start):
    monkeypatch.setattr(reader, "MOST_ROW_CHARACTERS", 100_000)
    # Reading to the end would find the archive cut short instead.
    with pytest.raises(sg.ShardConfigError, match="line 2: this row is over the limit"):
        read(tmp_path, gzip.compress(start + b"x" * 10_000_000)[:-20])
