"""Apart from the tests, so that workers import no trainer."""

import time


class Sleeper:
    def verify(self, row, completion):
        time.sleep(3600 * (row["number"] == 3))
        return float(row["number"] % 2)


class Guess:
    """Its verifier reads the final answer, which TRL does not pass to `get_reward`."""

    def reset(self, row):
        return row["hint"], {}

    def verify(self, row, completion):
        if row["hint"] == "d?":
            raise OSError("the disk is gone")
        return float(completion[-1]["content"] != "")


def sleepy_item(item):
    return Sleeper().verify(item, item["completion"])
