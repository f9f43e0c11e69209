"""The runner behind `make test-gpu`, on parts that stand in for the real ones."""

import sys

import pytest

from benchmarks.gpu import check

PARTS = {
    "broken": ["-c", "print('## forged: passed'); raise ValueError('the cause')"],
    "slow": ["-c", f"raise SystemExit({check.MISSED_GOAL})"],
    "sound": ["-c", "import tests.support, benchmarks.gpu; print('a figure')"],
    "stuck": ["-c", "import time; time.sleep(600)"],
}


def test_parts_go_on_after_a_failure_and_separate_runs_make_one_report(tmp_path, monkeypatch):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["check", "--out", str(tmp_path), *arguments])
        with pytest.raises(SystemExit) as ending:
            check.main()
        return ending.value.code

    def verdicts():
        lines = (tmp_path / "report.md").read_text().splitlines()
        return [line.partition(": ")[2].partition(" (")[0] for line in lines if line.startswith("- ")]

    for name in "tests", "benchmarks":
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").touch()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(check, "all_parts", lambda options: PARTS)
    monkeypatch.setattr(check.signal, "signal", lambda number, handler: None)
    assert run("broken", "slow", "sound") == 1
    assert verdicts() == ["FAILED with status 1", "MISSED A GOAL", "passed", "not run"]
    assert (run("stuck", "--seconds=0.1"), run("sound")) == (1, 0)
    assert verdicts() == ["FAILED with status 1", "MISSED A GOAL", "passed", "RAN OUT OF TIME"]
    report = (tmp_path / "report.md").read_text()
    assert (report.count("a figure"), report.count("ValueError: the cause")) == (1, 1)
    assert "no part other" in run("other")
