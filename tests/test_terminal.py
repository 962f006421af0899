from shardgym.terminal import for_a_terminal


def test_whatever_could_steer_a_terminal_is_spelt_out():
    text = "\x1b[2Jok\rno\x07\x9b1m\u202eabc\udc80"
    assert for_a_terminal(text) == r"\x1b[2Jok\rno\x07\x9b1m\u202eabc\udc80"


def test_other_text_is_left_as_it_is():
    text = "naïve 数学 [red]x[/red]\tb\\n\n"
    assert for_a_terminal(text) == text
