"""Real processes, stopped by real signals."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest

from tests.support.personal_cases import low_rank_case

FIT = ["fit", "data.csv", "--site", "site", "--target", "y", "--out"]


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = low_rank_case(sites=20, rows=30, classes=2).table()
    table.to_csv("data.csv", index=False)
    return table


def stop_after(arguments, run, exchanges, how):
    """Signal the command once its checkpoint has passed this many exchanges."""
    index = run / "checkpoint/fit/checkpoint.json"
    process = subprocess.Popen(
        [sys.executable, "-m", "fedspan", *arguments],
        env=os.environ | {"FEDSPAN_CHECKPOINT_SECONDS": "0"},
        stderr=subprocess.PIPE,
        text=True,
        # A shell's background jobs, such as a test run, inherit an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while not index.exists() or json.loads(index.read_text())["traffic"]["exchanges"] < exchanges:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.002)
    process.send_signal(how)
    return process.communicate()[1], process.returncode


def test_a_run_stopped_three_times_ends_with_the_same_bits(cli, tmp_path):
    run = tmp_path / "run"
    stop_after([*FIT, "run"], run, 5, signal.SIGKILL)
    assert "fedspan resume" in cli("predict", "run", "data.csv", "--out", "out.csv").err
    assert "unfinished run" in cli(*FIT, "run").err
    message, code = stop_after(["resume", "run"], run, 20, signal.SIGINT)
    assert (message.strip(), code) == ("Interrupted. Go on with: fedspan resume run", 130)
    stop_after(["resume", "run"], run, 35, signal.SIGKILL)
    assert cli("resume", "run").code == 0

    # The report holds the command, so both runs go by one name.
    resumed = run.rename(tmp_path / "resumed")
    cli(*FIT, "run")
    for path in run.iterdir():
        assert (resumed / path.name).read_bytes() == path.read_bytes(), path.name
    assert "already finished" in cli("resume", "run").err


def test_changed_data_is_refused_and_the_checkpoint_survives(cli, table, tmp_path):
    stop_after([*FIT, "run"], tmp_path / "run", 5, signal.SIGKILL)
    table.assign(x0=table["x0"].mask(table.index == 7, 0.5)).to_csv("data.csv", index=False)
    refused = cli("resume", "run")
    assert (refused.code, "data has changed" in refused.err) == (1, True)
    table.to_csv("data.csv", index=False)
    assert cli("resume", "run").code == 0
