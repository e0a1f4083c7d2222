"""Runs the benchmarks that docs/performance.md names, and rewrites its tables and its chart."""

import argparse
import itertools
import re
import subprocess
import sys
from pathlib import Path

from matplotlib import pyplot

BENCH = Path(__file__).parent
PAGE = BENCH.parent / "docs/performance.md"
TIMED_GPU = [str(BENCH.parent / "scripts/simulate"), "--timed", "4090"]
TABLES = re.compile(r"<!-- bench/(.+?) -->\n(.*?)<!-- end -->", re.DOTALL)


def tables_of(command: str) -> str:
    script, *arguments = command.split()
    print(f"bench/{command}", flush=True)
    python = [*TIMED_GPU * (script == "whole_job.py"), sys.executable]
    output = subprocess.check_output([*python, str(BENCH / script), *arguments], text=True)
    groups = itertools.groupby(output.splitlines(), lambda line: line.startswith("| "))
    tables = ["\n".join(lines) for is_table, lines in groups if is_table]
    return re.sub(r"-{4,}", "---", re.sub(" +", " ", "\n\n".join(tables))) + "\n"


def draw(tables: str) -> None:
    lines = tables.split("\n\n")[0].splitlines()
    header, _, *rows = ([c.strip() for c in line.split("|")[1:-1]] for line in lines)
    names = [cell.partition(":")[0] for cell in header if ":" in cell]
    columns = [i for i, cell in enumerate(header) if cell == "over the faster peer"]
    figure, axes = pyplot.subplots(figsize=(7.5, 9), layout="constrained")
    height = 0.84 / len(columns)
    for k, (name, column) in enumerate(zip(names, columns, strict=True)):
        ratios = [float(row[column].removesuffix("x")) for row in rows]
        places = [i + (k + 0.5) * height - 0.42 for i in range(len(rows))]
        bars = axes.barh(places, ratios, height, label=name)
        axes.bar_label(bars, fmt="%.2fx", padding=2, fontsize=8)
    axes.set_yticks(range(len(rows)), [row[0] for row in rows])
    axes.legend()
    axes.axvline(1, color="black", linewidth=1)
    axes.invert_yaxis()
    axes.margins(x=0.1, y=0.01)
    axes.set_xlabel("speed of opt.step() over the faster peer (bf16 unless named)")
    figure.savefig(PAGE.with_suffix(".png"), dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scripts", nargs="*", help="only these, such as step.py")
    scripts = parser.parse_args().scripts
    for command, _ in TABLES.findall(PAGE.read_text()):
        if scripts and command.split()[0] not in scripts:
            continue
        opening, tables = f"<!-- bench/{command} -->\n", tables_of(command)
        before, _, rest = PAGE.read_text().partition(opening)
        PAGE.write_text(f"{before}{opening}\n{tables}\n{rest[rest.index('<!-- end -->') :]}")
    draw(dict(TABLES.findall(PAGE.read_text()))["step.py"].strip())


if __name__ == "__main__":
    main()
