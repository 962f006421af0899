from tests.support import python

SCRIPT = """
import logging, os, sys, tempfile
from shardgym.process.line_tags import tag_output, tag_records

row = ""
tag_output(lambda: row)
tag_records(lambda: row)
print("outside")
row = "abc"
print("two", "words\\nand a line")
logging.basicConfig(format="%(shardgym_id)s: %(message)s")
logging.warning("a record")
with tempfile.TemporaryFile() as captured:
    os.dup2(captured.fileno(), 1)
    print("an answer")
    assert os.pread(captured.fileno(), 100, 0) == b"an answer\\n"
"""


def test_a_rows_lines_have_its_id_unless_a_grader_captures_them():
    done = python("-u", "-c", SCRIPT)
    assert done.stdout == "outside\n[abc] two words\n[abc] and a line\n"
    assert (done.returncode, done.stderr) == (0, "[abc] abc: a record\n")


def test_a_stream_that_is_no_file_is_left_as_it_is():
    script = """
import sys, types
from shardgym.process.line_tags import tag_output

sys.stdout, sys.stderr = types.SimpleNamespace(write=sys.stdout.write, flush=sys.stdout.flush), None
tag_output(lambda: "abc")
print("words")
"""
    done = python("-c", script)
    assert (done.returncode, done.stdout) == (0, "words\n")
