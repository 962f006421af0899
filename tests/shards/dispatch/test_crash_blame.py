from shardgym.shards.dispatch.crash_blame import Blame, Caught, Generation, Verdict, judge
from shardgym.shards.messages import Death

FIRST, SECOND, THIRD, FOURTH = (Generation("env/0", number) for number in range(4))


def group(*ids, size=None, blame=None, may_retry=True):
    return Caught(frozenset(ids), size or len(ids), blame or Blame(), may_retry)


def death(*started, **facts):
    return Death("It died.", started=frozenset(started), **facts)


def test_a_group_has_begun_if_any_of_its_rows_has_started_or_ended():
    verdicts = judge(death(1), FIRST, [group(1, 2), group(3), group(4, size=2)])
    assert [verdict.begun for verdict in verdicts] == [True, False, True]
    assert [verdict.blame.cohort for verdict in verdicts] == [2, 0, 2]


def test_nobody_is_blamed_for_a_kill_of_ours():
    assert judge(death(1, deliberate=True), FIRST, [group(1)]) == [Verdict(True, Blame())]


def test_a_known_culprit_is_blamed_alone_and_is_poison_the_second_time():
    guilty, beside = judge(death(1, 2, culprit=1, by_row=True), FIRST, [group(1), group(2)])
    assert beside.blame == Blame() and guilty.blame.company_allowed == 1 and not guilty.blame.is_poison
    (again,) = judge(death(1, culprit=1, by_row=True), SECOND, [group(1, blame=guilty.blame)])
    assert again.blame.is_poison and again.excused == (FIRST, SECOND)
    assert "has killed 2 replicas" in again.blame.failure(death()).message


def test_a_death_by_the_row_of_another_holder_blames_none_of_ours():
    assert judge(death(1, by_row=True), FIRST, [group(1)]) == [Verdict(True, Blame())]


def test_an_unknown_killer_is_sought_in_ever_smaller_company():
    def all_die(generation, blame, count):
        return judge(death(*range(count)), generation, [group(n, blame=blame) for n in range(count)])[0]

    once = all_die(FIRST, Blame(), 64)
    assert (once.blame.company_allowed, once.excused) == (None, ())
    twice = all_die(SECOND, once.blame, 64)
    assert (twice.blame.company_allowed, twice.excused) == (8, (SECOND,))
    assert not all_die(THIRD, twice.blame, 8).blame.is_poison
    alone = all_die(THIRD, twice.blame, 1)
    assert not alone.blame.is_poison and alone.excused == (THIRD,)
    assert all_die(FOURTH, alone.blame, 1).excused == (FIRST, SECOND, THIRD, FOURTH)


def test_a_suspect_on_its_last_try_gives_all_its_restarts_back():
    suspect = group(1, blame=Blame((FIRST,), 2), may_retry=False)
    assert judge(death(1, 2), SECOND, [suspect, group(2)])[0].excused == (FIRST, SECOND)
