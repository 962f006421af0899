from shardgym.process import stacks
from shardgym.process.stacks import Frame

SITE = "/venv/lib/python3.13/site-packages"
OURS = Frame(stacks.__file__, 1, "ours")
STANDARD = Frame(stacks.re.__file__, 2, "match")
LIBRARY = Frame(f"{SITE}/sympy/core.py", 3, "simplify")


def test_the_place_is_the_users_innermost_line_and_then_the_librarys():
    run, helper = Frame("/home/me/env.py", 10, "run"), Frame("<string>", 20, "helper")
    stack = stacks.users_part(
        (Frame("<string>", 1, "<module>"), OURS, STANDARD, run, helper, LIBRARY, STANDARD)
    )
    assert stack[0] == run and stacks.place(stack) == f"<string>:20 in helper, inside {LIBRARY}"
    assert stacks.place((run, STANDARD)) == "/home/me/env.py:10 in run"
    assert stacks.users_part((OURS, STANDARD)) == ()


def test_an_env_that_is_installed_is_the_users_own():
    stack = (Frame(f"{SITE}/my_env/env.py", 1, "run"), Frame(f"{SITE}/my_env/score.py", 2, "score"), LIBRARY)
    assert stacks.place(stack).startswith(f"{stack[1]}, inside")


def test_a_deep_stack_keeps_both_ends():
    stack = stacks.users_part(tuple(Frame("env.py", line, "recurse") for line in range(5000)))
    assert (len(stack), stack[0].line, stack[-1].line) == (100, 0, 4999)
