"""Runs every GPU test and benchmark on a machine with no network, and prints the results.

`prepare FOLDER` builds hostadam and gathers the other packages, on a machine with a network and the
same Python release. `run FOLDER` needs torch, numpy, transformers, accelerate, peft and lightning.
It installs nothing outside build/gpu-check.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
WORK = ROOT / "build/gpu-check"
SIMULATED_DRIVER = ROOT / "build/native/tests/simulated_gpu/libcuda.so.1"
PIP = [sys.executable, "-m", "pip"]
# DeepSpeed's needs are listed by hand, because asking for them would fetch torch too.
TOOLS = ["ninja", "pytest", "pytest-xdist", "hypothesis", "expecttest"]
DEEPSPEED_NEEDS = ["einops", "hjson", "msgpack", "psutil", "py-cpuinfo", "pydantic", "tqdm"]
PEERS = ["torchao==0.18.0", "bitsandbytes==0.51.0"]
TOTAL_SECONDS = 540
STAGES = ["whole-job", "rates", "cpp", "python", "frameworks"]
MOST_TEST_WORKERS = 4
# The 8B job runs first, and the peers get what is left of the stage's time.
WHOLE_JOB = (
    "--cases 512x16 2048x16 --gpu-gib 24 --rounds 1 --peer-layers 2 "
    "--contenders readme paged zero3 reflow"
)
# A rehearsal computes on the CPU, perhaps on few cores.
REHEARSAL_SLOWDOWN = 8
# On a GPU, transformers would download kernels at `model.train()`.
OFFLINE = {"USE_HUB_KERNELS": "0", "HF_HUB_OFFLINE": "1"}


def keep_one_cuda_release(wheel: Path, major: int) -> None:
    """Most of the 50 MB of bitsandbytes are libraries for other CUDA releases and other GPUs."""
    foreign = re.compile(rf"/libbitsandbytes_(?!cpu|cuda{major})")
    with zipfile.ZipFile(wheel) as whole:
        kept = [(i, whole.read(i)) for i in whole.infolist() if not foreign.search(i.filename)]
    with zipfile.ZipFile(wheel, "w") as smaller:
        for member, content in kept:
            smaller.writestr(member, content)


def prepare(folder: Path, cuda_major: int) -> None:
    from requirements import requirements

    wheel = [*PIP, "wheel", "-q", "-w", str(folder)]
    subprocess.run([*wheel, *TOOLS, *DEEPSPEED_NEEDS, "setuptools"], check=True)
    deepspeed = [line for line in requirements("develop") if line.startswith("deepspeed")]
    subprocess.run([*wheel, "--no-deps", *deepspeed, *PEERS], check=True)
    keep_one_cuda_release(next(folder.glob("bitsandbytes-*.whl")), cuda_major)
    with tempfile.TemporaryDirectory() as build:
        settings = {
            "build-dir": build,
            "build.targets": "_core;cuda_tests",
            "cmake.define.HOSTADAM_DEVELOP": "ON",
            "cmake.define.CMAKE_EXE_LINKER_FLAGS": "-static-libstdc++ -s",
        }
        options = [f"--config-settings={name}={value}" for name, value in settings.items()]
        subprocess.run([*wheel, "--no-deps", *options, str(ROOT)], check=True)
        shutil.copy(Path(build, "tests/cuda_tests"), folder)


class Check:
    def __init__(self, slowdown: int) -> None:
        self.slowdown = slowdown
        self.environment = {**os.environ, **OFFLINE, "PYTHONUNBUFFERED": "1"}
        self.environment.pop("HOSTADAM_CUDA_DRIVER", None)
        self.environment["TORCH_EXTENSIONS_DIR"] = str(WORK / "extensions")
        self.rows: list[list[str]] = []
        self.failed = False
        self.deadline = time.monotonic() + TOTAL_SECONDS * slowdown

    def prepend(self, variable: str, path: Path) -> None:
        known = [self.environment[variable]] if self.environment.get(variable) else []
        self.environment[variable] = os.pathsep.join([str(path), *known])

    def stage(self, title: str, limit_s: int, *command: object) -> bool:
        """Runs a command, and shows the end of its output only if it fails."""
        print(f"{title}...", flush=True)
        log, start = WORK / f"{title}.log", time.monotonic()
        limit_s = max(min(limit_s * self.slowdown, int(self.deadline - start)), 1)
        with log.open("w") as output:
            # timeout(1) also ends the command's children.
            status = subprocess.run(
                ["timeout", "--kill-after=5", str(limit_s), *map(str, command)],
                cwd=ROOT,
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
            ).returncode
        verdict = {0: "passed", 124: "TIMED OUT"}.get(status, "FAILED")
        self.rows.append([title, f"{verdict} in {time.monotonic() - start:.0f} s"])
        if status != 0:
            self.failed = True
            print("\n".join(log.read_text().splitlines()[-40:]), f"\n(all of it: {log})")
        return status == 0


def install(check: Check, folder: Path) -> bool:
    prefix = WORK / "prefix"
    options = ["--no-index", "--no-deps", "--no-compile", "--ignore-installed", "--prefix", prefix]
    if not check.stage("install", 30, *PIP, "install", *options, *sorted(folder.glob("*.whl"))):
        return False
    packages = next(prefix.glob("**/hostadam-*.dist-info")).parent
    check.prepend("PYTHONPATH", packages)
    check.prepend("PATH", next(prefix.glob("**/bin/ninja")).parent)
    # cuda_tests needs the wheel's oneTBB.
    check.prepend("LD_LIBRARY_PATH", packages / "hostadam/lib")
    return True


def run_stages(check: Check, folder: Path, args: argparse.Namespace) -> None:
    simulate = [ROOT / "scripts/simulate"]
    timed = [*[*simulate, "--timed", "4090"] * args.rehearse, sys.executable]
    job = [ROOT / "bench/whole_job.py", *WHOLE_JOB.split(), *["--layers=2"] * args.rehearse]
    driver = [f"HOSTADAM_CUDA_DRIVER={SIMULATED_DRIVER}"] * args.rehearse
    workers = f"--numprocesses={min(len(os.sched_getaffinity(0)), MOST_TEST_WORKERS)}"
    pytest = [*simulate * args.rehearse, sys.executable, "-m", "pytest", "-q", "--tb=short"]
    pytest += [workers, "--dist=loadfile", "-m"]
    stages: dict[str, tuple[int, list[object]]] = {
        "whole-job": (300, [*timed, *job, "--json", WORK / "whole-job.json"]),
        "rates": (30, [*timed, ROOT / "bench/card_rates.py", "--json", WORK / "rates.json"]),
        "cpp": (30, ["env", *driver, folder / "cuda_tests"]),
        "python": (150, [*pytest, "gpu and not (frameworks or downloads)"]),
        "frameworks": (TOTAL_SECONDS, [*pytest, "frameworks"]),
    }
    for name in args.stages:
        seconds, command = stages[name]
        check.stage(name, seconds, *command)


def run(folder: Path, args: argparse.Namespace) -> bool:
    if not list(folder.glob("hostadam-*.whl")):
        sys.exit(f"{folder} holds no wheel of hostadam; fill it with `prepare`")
    check = Check(REHEARSAL_SLOWDOWN if args.rehearse else 1)
    # The harness imports torch, which `prepare` does without, and changes the environment.
    sys.path.append(str(ROOT / "bench"))
    from harness import print_table  # isort: skip
    import torch

    if not args.rehearse and not torch.cuda.device_count():
        sys.exit("torch sees no GPU; --rehearse runs on a simulated one")
    shutil.rmtree(WORK, ignore_errors=True)
    WORK.mkdir(parents=True)
    if install(check, folder):
        run_stages(check, folder, args)

    for file in WORK.glob("*.json"):
        for header, *rows in json.loads(file.read_text())["tables"]:
            print_table(header, rows)
    print_table(["stage", "result"], check.rows)
    return not check.failed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["prepare", "run"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cuda", type=int, default=13, help="the major release that torch is for")
    parser.add_argument("--stages", nargs="*", choices=STAGES, default=STAGES, help="what to run")
    parser.add_argument("--rehearse", action="store_true", help="use the simulated GPU")
    args = parser.parse_args()
    if args.action == "prepare":
        prepare(args.folder, args.cuda)
    elif not run(args.folder.resolve(), args):
        sys.exit(1)


if __name__ == "__main__":
    main()
