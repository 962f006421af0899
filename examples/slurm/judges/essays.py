"""An environment whose reward is a judge's verdict."""

import json
import os
from typing import Any
from urllib.request import Request, urlopen


class Essays:
    def run(self, row: dict[str, Any]) -> dict[str, Any]:
        body = {"model": "judge", "messages": [{"role": "user", "content": row["essay"]}]}
        url = f"{os.environ['SHARDGYM_GRADER_URL']}/chat/completions"
        with urlopen(Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})) as answer:
            verdict = json.load(answer)["choices"][0]["message"]["content"]
        return {"reward": {"pass": 1.0, "fail": 0.0}[verdict]}
