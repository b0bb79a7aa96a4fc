"""CPU seconds and peak memory of reading a table, beside pandas on the same file.

python benchmarks/tables.py
"""

import io
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd

#: Each reading runs in a process of its own, after the imports, so that its peak is its own.
PROGRAM = """
import re, sys, time, pandas, openpyxl, python_calamine
from fedspan import Sites
path, start = sys.argv[1], time.process_time()
{reading}
peak = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
print(f"{{time.process_time() - start:.2f}} s, {{int(peak) >> 10:,}} MiB")
"""


def visits(rows):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(50, 10, (rows, 8)).round(2)).add_prefix("x")
    return frame.assign(ward=rng.choice(["east", "west"], rows), age=rng.integers(20, 90, rows))


def write_with_styles(path, count):
    """A small table in a workbook whose table of styles has this many entries."""
    visits(10).to_excel(plain := io.BytesIO(), index=False)
    style = b'<xf numFmtId="0" fontId="0" fillId="0" borderId="0"/>'
    with zipfile.ZipFile(plain) as old, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b"</cellXfs>", style * count + b"</cellXfs>"))


def measure(reading, path):
    command = [sys.executable, "-c", PROGRAM.format(reading=reading), path]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def main(folder):
    visits(1_000_000).to_csv(folder / "million-rows.csv", index=False)
    visits(20_000).to_excel(folder / "20000-rows.xlsx", index=False)
    write_with_styles(folder / "500000-styles.xlsx", 500_000)
    print("| File | fedspan | pandas |\n|---|---|---|")
    for path in sorted(folder.iterdir()):
        peer = "pandas.read_csv(path)" if path.suffix == ".csv" else "pandas.read_excel(path)"
        print(f"| {path.name} | {measure('Sites(path).load()', path)} | {measure(peer, path)} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
