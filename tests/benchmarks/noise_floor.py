"""The standard layer against itself in separate processes: how far from 1, and how often the interval covers it.

python tests/benchmarks/noise_floor.py [RUNS]
"""

import csv
import io
import statistics
import subprocess
import sys

COMMAND = [sys.executable, "-m", "cnnbench", "layer", "--type", "standard", "--format", "csv"]

if __name__ == "__main__":
    rows = []
    for _ in range(int(sys.argv[1]) if sys.argv[1:] else 10):
        rows += csv.DictReader(io.StringIO(subprocess.check_output(COMMAND, text=True)))
    errors = [abs(float(row["speedup"]) - 1) for row in rows]
    covered = sum(float(row["speedup_low"]) <= 1 <= float(row["speedup_high"]) for row in rows)
    print(f"error: median {statistics.median(errors):.2%}, largest {max(errors):.2%}")
    print(f"within 1%: {sum(error <= 0.01 for error in errors)} of {len(rows)}; intervals that contain 1: {covered}")
