"""What the tutorial's study costs if no two parties share a folder.

Each command is a process of its own, run with --once. After each, the new files in a site's
subfolder are copied to the other party, which counts as one delivery.

Usage: python -m benchmarks.carrying
"""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import print_table
from fedspan.cli.commands.deploy import AWAITING
from fedspan.experiments import demo_study

SITES = list(demo_study.PATIENTS)


def command(home: Path, *arguments: str) -> tuple[int, float]:
    """The exit status, and the seconds of processor time."""
    before = os.times()
    program = [sys.executable, "-m", "fedspan", "deploy", *arguments]
    done = subprocess.run(program, cwd=home, capture_output=True, text=True)
    assert done.returncode in (0, AWAITING), done.stderr
    return done.returncode, sum(os.times()[2:4]) - sum(before[2:4])


def carry(sender: Path, receiver: Path, site: str, pattern: str) -> int:
    """Copy the files that the receiver lacks, and return their bytes."""
    (target := receiver / "exchange" / site).mkdir(parents=True, exist_ok=True)
    files = (sender / "exchange" / site).glob(pattern)
    new = [path for path in files if not (target / path.name).exists()]
    return sum(Path(shutil.copy(path, target)).stat().st_size for path in new)


def set_up(root: Path) -> Path:
    (keys := root / "coordinator" / "keys").mkdir(parents=True)
    (keys.parent / "plan.toml").write_text(demo_study.PLAN)
    for site, table in demo_study.hospital_tables(0).items():
        (root / site).mkdir()
        table.to_csv(root / site / "data.csv", index=False)
        command(root / site, "key", site)
        shutil.copy(root / site / site / f"{site}.pub", keys)
    command(keys.parent, "invite", "plan.toml")
    for site in SITES:
        shutil.copy(keys.parent / "plan.invitation", root / site)
    return keys.parent


def main(root: Path) -> None:
    coordinator, status, seconds, sizes = set_up(root), AWAITING, [], []
    while status == AWAITING:
        status, spent = command(coordinator, "run", "plan.toml", "--out", "run", "--once")
        seconds.append(spent)
        for site in SITES:
            sizes.append(carry(coordinator, root / site, site, "*.request"))
            given = site, "data.csv", "--invitation", "plan.invitation", "--once"
            seconds.append(command(root / site, "join", *given)[1])
            if status == AWAITING:  # nobody waits for the last receipt
                sizes.append(carry(root / site, coordinator, site, "*.reply"))
    rows = [
        ("Hand-overs", len(seconds) // (1 + len(SITES))),
        ("Commands, after the keys and the invitation", len(seconds)),
        ("Deliveries", len(sizes)),
        ("Largest delivery, kB", round(max(sizes) / 1e3)),
        ("All deliveries, kB", round(sum(sizes) / 1e3)),
        ("Seconds a command, median", round(statistics.median(seconds), 1)),
        ("Seconds a command, most", round(max(seconds), 1)),
    ]
    print_table(("", "Measured"), rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
