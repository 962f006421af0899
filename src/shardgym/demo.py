"""Two small environments, each with a scripted policy that is sometimes wrong. The smoke test runs them."""

import asyncio
import random
from fractions import Fraction
from typing import Any

CONFIG = {
    "placement_strategy": "PACK",
    "spinup_timeout": 300,
    "shards": [
        {"name": "guess", "backend": "python", "entrypoint": "shardgym.demo:GuessTheNumber", "replicas": 2},
        {"name": "fractions", "backend": "python", "entrypoint": "shardgym.demo:AddFractions"},
    ],
}


class GuessTheNumber:
    """A game of several turns. The policy bisects, but now and then guesses at random and runs out of turns."""

    def __init__(self, highest: int = 100, turns: int = 7, sloppiness: float = 0.4) -> None:
        self._highest = highest
        self._turns = turns
        self._sloppiness = sloppiness

    async def run(self, row: dict[str, Any]) -> dict[str, Any]:
        dice = random.Random(row["seed"])
        secret = dice.randint(1, self._highest)
        low, high = 1, self._highest
        guesses: list[int] = []
        while len(guesses) < self._turns and secret not in guesses:
            await asyncio.sleep(0.01)  # Where a real policy would be awaited.
            guess = dice.randint(low, high) if dice.random() < self._sloppiness else (low + high) // 2
            guesses.append(guess)
            low, high = (guess + 1, high) if guess < secret else (low, guess - 1)
        return {"reward": float(secret in guesses), "guesses": guesses}


class AddFractions:
    """A graded task. The policy sometimes adds numerators and denominators; any equal fraction is right."""

    def __init__(self, sloppiness: float = 0.25) -> None:
        self._sloppiness = sloppiness

    def run(self, row: dict[str, Any]) -> dict[str, Any]:
        dice = random.Random(row["seed"])
        a, b, c, d = (dice.randint(1, 12) for _ in range(4))
        answer = f"{a + c}/{b + d}" if dice.random() < self._sloppiness else f"{a * d + c * b}/{b * d}"
        right = Fraction(answer) == Fraction(a, b) + Fraction(c, d)
        return {"reward": float(right), "question": f"{a}/{b} + {c}/{d}", "answer": answer}
