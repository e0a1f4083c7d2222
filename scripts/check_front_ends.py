"""Runs the recipes of docs/frameworks.md under the real front ends, on the simulated GPU.

Their pins conflict with ours and with each other's, so each is installed into an environment of its
own in build/front-ends, which borrows torch and hostadam from the one that runs this script.
"""

import argparse
import importlib.metadata
import os
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
# The borrowed commands would leave the environment, so it gets its own.
LAUNCHERS = {
    "torchrun": "torch.distributed.run",
    "accelerate": "accelerate.commands.accelerate_cli",
}


class FrontEnd(NamedTuple):
    """One front end. Its requirements and its tests are separated by spaces."""

    requirements: str
    tests: str
    # pip does not follow these packages' own requirements, which ask for another torch.
    without_dependencies: str = ""
    # The training script is in no package, so this option has to say where it is.
    option: str = ""


FRONT_ENDS = {
    "llama-factory": FrontEnd(
        f"llamafactory==0.9.5 transformers=={os.environ.get('TRANSFORMERS', '4.57.6')}",
        "tests/long/test_llama_factory.py tests/python/frameworks/test_trainer_arguments.py",
    ),
    "ms-swift": FrontEnd("ms-swift==4.6.0", "tests/long/test_ms_swift.py"),
    "axolotl": FrontEnd(
        "transformers==5.20.1 trl==1.14.1 peft==0.21.2 accelerate==1.15.0 datasets==5.0.1 addict "
        "art colorama evaluate fire immutabledict mistral-common numba nvidia-ml-py posthog "
        "python-dotenv requests scipy sentencepiece wandb fastcore",
        "tests/long/test_axolotl.py",
        "axolotl==0.21.0 axolotl-contribs-lgpl==0.0.7 axolotl-contribs-mit==0.0.6",
    ),
    "diffusers": FrontEnd(
        "diffusers==0.44.0 torchvision",
        "tests/long/test_image_scripts.py::test_diffusers",
        option="diffusers-checkout",
    ),
    "kohya": FrontEnd(
        "transformers==4.57.6 accelerate==1.6.0 diffusers==0.32.1 torchvision ftfy imagesize "
        "opencv-python-headless sentencepiece toml voluptuous",
        "tests/long/test_image_scripts.py::test_kohya",
        option="kohya-command",
    ),
}


def install(name: str) -> Path:
    """Returns the folder of the environment's commands."""
    folder, front_end = ROOT / "build/front-ends" / name, FRONT_ENDS[name]
    commands, record = folder / "bin", folder / "installed.txt"
    torch = f"torch=={importlib.metadata.version('torch')}"
    wanted = f"{front_end.requirements} {front_end.without_dependencies} {torch}"
    if record.exists() and record.read_text() == wanted:
        return commands
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": str(folder)}))
    (packages / "borrowed.pth").write_text(
        f"import site; site.addsitedir({site.getsitepackages()[0]!r})\n"
        f"import runpy; runpy.run_path({str(ROOT / 'tests/long/restore_jit_script.py')!r})\n"
    )
    pip = [str(commands / "python"), "-m", "pip", "install", "-q", "--no-warn-conflicts"]
    # Naming our torch keeps pip from choosing another.
    subprocess.run([*pip, torch, *front_end.requirements.split()], check=True)
    if alone := front_end.without_dependencies.split():
        subprocess.run([*pip, "--no-deps", "--ignore-requires-python", *alone], check=True)
    for command, module in LAUNCHERS.items():
        (commands / command).write_text(
            f'#!/bin/sh\nexec "$(dirname "$0")/python" -m {module} "$@"\n'
        )
        (commands / command).chmod(0o755)
    record.write_text(wanted)
    return commands


def passes(name: str, args: argparse.Namespace) -> bool:
    commands = install(name)
    path = [str(commands), str(Path(sys.executable).parent), os.environ["PATH"]]
    environment = {
        **os.environ,
        "PATH": os.pathsep.join(path),
        # The borrowed packages register plugins that their older releases here lack.
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "FRONT_END_FLAGS": args.flags,
        "DIFFUSERS_CHECKOUT": args.diffusers_checkout,
        "KOHYA_COMMAND": args.kohya_command,
    }
    command = ["scripts/simulate", "python", "-m", "pytest", "-q", "-k", args.k]
    command += FRONT_ENDS[name].tests.split()
    return subprocess.run(command, cwd=ROOT, env=environment, check=False).returncode == 0


def outcome(name: str, args: argparse.Namespace) -> str:
    option = FRONT_ENDS[name].option
    if option and not getattr(args, option.replace("-", "_")):
        return f"not run, because its training script is in no package; pass --{option}"
    try:
        return "passed" if passes(name, args) else "failed"
    except subprocess.CalledProcessError:
        return "failed to install"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"default: {' '.join(FRONT_ENDS)}")
    parser.add_argument(
        "--flags",
        default="",
        help="for `hostadam run`, as in --flags='--offload-gradients true --overlap'. "
        "LLaMA-Factory's jobs have their own.",
    )
    parser.add_argument(
        "--diffusers-checkout",
        default="",
        type=lambda path: path and os.path.abspath(path),
        help="a checkout of diffusers at the tag of the release that is installed",
    )
    parser.add_argument(
        "--kohya-command",
        default="",
        help="a script of kohya's that takes --blocks_to_swap, such as flux_train.py, with the "
        "arguments for its model and its data. All paths must be absolute.",
    )
    parser.add_argument("-k", default="", help="only the tests that match, as in pytest")
    args = parser.parse_args()
    if unknown := set(args.names) - FRONT_ENDS.keys():
        parser.error(f"there is no front end {min(unknown)!r}")
    outcomes = {name: outcome(name, args) for name in args.names or FRONT_ENDS}
    print(*(f"{name}: {text}" for name, text in outcomes.items()), sep="\n")
    sys.exit(any(text.startswith("failed") for text in outcomes.values()))


if __name__ == "__main__":
    main()
