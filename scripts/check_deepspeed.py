"""Runs the ZeRO tests on other releases of DeepSpeed, on the simulated GPU.

Each release is installed into build/deepspeed. With --record, hostadam recognises a new release's
methods from then on, provided that the tests pass. Read the methods that it lists first.
"""

import argparse
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
TESTS = "tests/ranks/test_deepspeed_zero.py"
# It is loaded by its path, because importing hostadam would import torch.
RELEASES = runpy.run_path(str(ROOT / "python/hostadam/_frameworks/deepspeed/releases.py"))
RECORD: Path = RELEASES["RECORD"]
SOURCES = {RELEASES["STAGE_1_AND_2"]: "stage_1_and_2.py", RELEASES["STAGE_3"]: "stage3.py"}


def numbers(release: str) -> tuple[int, ...]:
    return tuple(map(int, release.split(".")))


def release_number(text: str) -> str:
    return ".".join(map(str, numbers(text)))


def features_of(release: str) -> list[str]:
    applies = {
        RELEASES["ONE_PASS"]: True,
        RELEASES["SMALL_BUFFERS"]: numbers(release) >= (0, 18, 3),
        RELEASES["WHOLE_SUMS"]: numbers(release) < (0, 19),
    }
    return [feature for feature, holds in applies.items() if holds]


def install(release: str) -> Path:
    folder = ROOT / "build/deepspeed" / release
    if not (folder / "deepspeed").is_dir():
        options = ["--quiet", "--no-deps", "--target", str(folder), f"deepspeed=={release}"]
        subprocess.run([sys.executable, "-m", "pip", "install", *options], check=True)
    return folder


def add(record: dict[str, Any], release: str, folder: Path) -> list[str]:
    """Adds the release to the record, and returns the methods whose bodies were not in it."""
    new = []
    for class_name, feature in RELEASES["RELIANCES"]:
        if feature not in features_of(release):
            continue
        entry = record.setdefault(feature, {"releases": []})
        entry["releases"] = sorted({*entry["releases"], release}, key=numbers)
        source = (folder / "deepspeed/runtime/zero" / SOURCES[class_name]).read_text()
        for method, fingerprint in RELEASES["fingerprints"](source, class_name, feature).items():
            known = entry.setdefault(class_name, {}).setdefault(method, [])
            if fingerprint not in known:
                known.append(fingerprint)
                new.append(f"{class_name}.{method} ({feature})")
    return new


def passes(folder: Path, pytest_options: list[str]) -> bool:
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path, "DEEPSPEED_RELEASE": folder.name}
    command = ["scripts/simulate", sys.executable, "-m", "pytest", "-q", TESTS, *pytest_options]
    return subprocess.run(command, cwd=ROOT, env=environment, check=False).returncode == 0


def check(release: str, records: bool, pytest_options: list[str]) -> bool:
    print(f"DeepSpeed {release}", flush=True)
    folder, before = install(release), RECORD.read_text()
    record = json.loads(before)
    if new := add(record, release, folder):
        print("Not recognised:", *new, sep="\n  ", flush=True)
    if not records:
        return not new and passes(folder, pytest_options)
    has_passed = False
    try:
        RECORD.write_text(json.dumps(record, indent=1, sort_keys=True) + "\n")
        has_passed = passes(folder, pytest_options)
    finally:
        if not has_passed:
            RECORD.write_text(before)
    return has_passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("releases", nargs="*", type=release_number, help="default: all recorded")
    parser.add_argument("--record", action="store_true")
    parser.add_argument("-k", default="", help="only the tests that match, as in pytest")
    args = parser.parse_args()
    releases = args.releases or RELEASES["record"]()[RELEASES["ONE_PASS"]]["releases"]
    if failed := [r for r in releases if not check(r, args.record, ["-k", args.k])]:
        sys.exit(f"Failed: {' '.join(failed)}")


if __name__ == "__main__":
    main()
