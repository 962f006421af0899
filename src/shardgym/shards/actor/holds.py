"""The reasons for which a replica that is up takes no new rows."""

from dataclasses import dataclass

from shardgym.outcome import Failure
from shardgym.shards.messages import DRAINING, WAITING_FOR_SERVICES, Hold, PolicyState

_OVERDUE = "the policy has been paused for longer than the timeout of paused()"


@dataclass
class Holds:
    """`outage` has the complaints about the gated services, and `refusal` the backend's own reason.

    While the replica drains, `draining` says what is left.
    """

    outage: str = ""
    refusal: str = ""
    draining: str = ""

    def current(self, policy: PolicyState) -> Hold | None:
        if self.draining:
            return Hold(DRAINING, self.draining)
        if policy.paused and not policy.overdue:
            return Hold("paused", "the policy is paused")
        if policy.paused:
            message = f"The row never began: {_OVERDUE}. Leave that block sooner, or raise its timeout."
            return Hold("paused", _OVERDUE, Failure("crashed", message, "PolicyPaused"))
        if self.outage:
            message = (
                f"The row waited for its whole timeout, and never began: {self.outage}. Check that service."
            )
            return Hold(WAITING_FOR_SERVICES, self.outage, Failure("crashed", message, "ServiceDown"))
        # The backend ends this itself, at the latest when the rows that it has are past their deadlines.
        return Hold("serving", self.refusal) if self.refusal else None

    @staticmethod
    def overlap(complaints: str, what: str = "row") -> Failure:
        return Failure(
            "crashed", f"A service was down while the {what} ran: {complaints}. Check it.", "ServiceDown"
        )
