"""Telling a verifier that scores an episode's state from one that only frees it."""

from types import SimpleNamespace as Answer

import pytest

from shardgym.backends.nemo_gym.session_use import session_use


class Request:
    pass


class Server:
    def act(self, body):
        self.scores[body.env_id] = 1
        self.count = self.count + 1
        self.board.last, _ = body.move
        self.moves.insert(0, body.move)

    def by_a_count(self, body):
        return Answer(reward=self.count == body.count)

    def by_a_field(self, body):
        return Answer(reward=self.board.last == body.move)

    def by_a_list(self, body):
        return Answer(reward=self.moves == body.moves)

    def _cached(self, body):
        self.cache[body.question] = body.answer
        return self.cache[body.question]

    def _score(self, body):
        return self.scores.get(body.env_id, 0)

    def plain(self, body):
        text = """
A line that begins further left than its method."""
        return {"reward": self._cached(body) == text}

    def frees_at_the_end(self, request: Request, body):
        session = request.session["id"]
        try:
            return Answer(reward=body.right)
        finally:
            self.scores.pop(session, None)

    def frees_first(self, request: Request, body):
        if session := request.session.get("id"):
            del self.states[session]
        print("freed", session, body)
        return Answer(reward=body.right)

    def reports_beside_the_reward(self, request: Request, body):
        seconds = self.timings.get(request.session["id"])
        return Answer(reward=body.right, seconds=seconds)

    def looks(self, request: Request, body):
        reward = 0.0
        if request.session["id"] in self.states:
            reward = 1.0
        return Answer(reward=reward)

    def takes(self, request: Request, body):
        first, _ = self.states.pop(request.session["id"])
        return Answer(reward=first)

    def returns_early(self, request: Request, body):
        if not request.session.get("seeded"):
            return Answer(reward=0.0)
        return Answer(reward=body.right)

    def has_it_filled_in(self, http: Request, body):
        result = {}
        self._fill(http, result)
        return result

    def leaves_it_to_a_helper(self, request: Request, body):
        return self._finish(request, reward=0.0)

    def by_an_id_in_the_body(self, body):
        return Answer(reward=self._score(body))


@pytest.mark.parametrize(
    ("verifier", "reads", "freed"),
    [
        ("plain", False, False),
        ("frees_at_the_end", False, True),
        ("frees_first", False, True),
        ("reports_beside_the_reward", False, False),
        ("by_a_count", True, False),
        ("by_a_field", True, False),
        ("by_a_list", True, False),
        ("looks", True, False),
        ("takes", True, True),
        ("returns_early", True, False),
        ("has_it_filled_in", True, True),
        ("leaves_it_to_a_helper", True, True),
        ("by_an_id_in_the_body", True, True),
    ],
)
def test_a_verifier_is_known_by_where_the_sessions_values_go(verifier, reads, freed):
    server = Server()
    endpoints = [server.act, getattr(server, verifier)]
    assert session_use(Server, endpoints[1], endpoints) == {"reads": reads, "freed": freed}


def test_a_verifier_with_no_source_is_taken_to_need_its_state():
    assert session_use(Server, eval("lambda body: 1"), []) == {"reads": True, "freed": True}
