import cyclopts
import numpy as np
import pydantic
import pytest

import shardgym as sg


def test_defaults_and_sizes():
    assert sg.CPUResourcesConfig().model_dump() == {
        "num_workers": 1,
        "num_cpus_per_worker": 1,
        "cpu_memory_per_worker": 2**30,
        "pg_pack_strategy": "SPREAD",
    }
    assert sg.CPUResourcesConfig(cpu_memory_per_worker="4GiB").cpu_memory_per_worker == 4 * 2**30


@pytest.mark.parametrize(
    "values", [(np.int64(2), np.float32(0.5), 2e9), ("2", "0.5", "2000000000"), (" 2.0\n", ".5", "2e9")]
)
def test_a_number_may_be_of_any_type_or_text(values):
    config = sg.CPUResourcesConfig(**dict(zip(sg.CPUResourcesConfig.model_fields, values, strict=False)))
    assert repr(list(config.model_dump().values())) == "[2, 0.5, 2000000000, 'SPREAD']"


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *(
            ("num_workers", value)
            for value in (0, -1, True, np.True_, "", "2GiB", "2.5", 2.5, np.nan, np.inf)
        ),
        *(("num_cpus_per_worker", value) for value in (0, 1e-9, True, "two", "nan", np.nan, np.inf)),
        *(("cpu_memory_per_worker", value) for value in (0, 1.5, np.inf, True, "inf", "0GiB", "much")),
        ("pg_pack_strategy", "spread"),
        ("num_gpus", 1),
    ],
)
def test_a_bad_value_is_refused_when_given_and_when_assigned(key, value):
    with pytest.raises(pydantic.ValidationError, match=key):
        sg.CPUResourcesConfig(**{key: value})
    with pytest.raises(pydantic.ValidationError, match=key):
        setattr(sg.CPUResourcesConfig(), key, value)


@pytest.fixture
def app():
    app = cyclopts.App(result_action="return_value", exit_on_error=False, print_error=False)

    @app.default
    def main(*, judge: sg.CPUResourcesConfig):
        return judge

    return app


@pytest.mark.parametrize(("text", "size"), [("4GiB", 4 * 2**30), ("1000", 1000)])
def test_it_is_a_cyclopts_parameter_group(app, text, size):
    parsed = app(
        f"--judge.num-workers 3 --judge.num-cpus-per-worker 0.5 --judge.cpu-memory-per-worker {text}"
    )
    assert parsed == sg.CPUResourcesConfig(num_workers=3, num_cpus_per_worker=0.5, cpu_memory_per_worker=size)


def test_it_stays_strict_under_cyclopts(app):
    for words in ("--judge.num-workers 2.5", "--judge.num-workers 0", "--judge.num-cpus-per-worker nan"):
        with pytest.raises(cyclopts.ValidationError):
            app(words)


def test_each_option_has_a_help_text(app, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "250")
    app("--help")
    text = capsys.readouterr().out
    assert all(field.description in text for field in sg.CPUResourcesConfig.model_fields.values())
