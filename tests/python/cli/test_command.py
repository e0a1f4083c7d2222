"""`hostadam run`."""

import inspect
import os
import signal
import subprocess
import sys

import pytest
import torch

import hostadam
from hostadam.__main__ import main
from hostadam._cli import run as run_command

RUN = [sys.executable, "-m", "hostadam", "run", "--"]
NOTICE = "no optimizer on this machine was taken over"


def test_arguments_and_exit_status_pass_unchanged():
    words = ["a b", "--", "$HOME", "", "-h"]
    script = 'printf "[%s]" "$@"; exit 7'
    result = subprocess.run(
        [*RUN, "sh", "-c", script, "sh", *words], capture_output=True, text=True
    )
    assert (result.returncode, result.stdout) == (7, "".join(f"[{word}]" for word in words))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGPIPE])
def test_signals_reach_the_command(number):
    with subprocess.Popen([*RUN, "sh", "-c", "echo; exec sleep 60"], stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        job.send_signal(number)
        assert job.wait() == -number


def test_a_missing_command_is_named():
    result = subprocess.run([*RUN, "no-such-program"], capture_output=True, text=True)
    assert result.returncode == 127
    assert "cannot run 'no-such-program'" in result.stderr
    assert NOTICE not in result.stderr


def test_python_keeps_its_path_and_its_own_sitecustomize_and_imports_nothing_heavy(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('theirs')")
    (tmp_path / "mine.py").write_text("import sys; print('torch' in sys.modules)")
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    output = subprocess.check_output(
        [*RUN, sys.executable, "-m", "mine"], env=environment, text=True
    )
    assert output.split()[-2:] == ["theirs", "False"]


def run(*words, flags=(), **environment):
    command = [*RUN[:-1], *flags, "--", *map(str, words)]
    return subprocess.run(
        command, capture_output=True, text=True, env={**os.environ, **environment}
    )


def test_flags_reach_the_optimizers_of_every_process(tmp_path):
    """Whichever of the two packages a process imports first, and through any launcher."""
    (tmp_path / "train.py").write_text(
        "import torch\n"
        "optimizer = torch.optim.Adam([torch.ones(8, requires_grad=True)])\n"
        "print(optimizer.defaults['state_dtype'], optimizer.max_grad_norm)\n"
    )
    script = '"$0" "$1/train.py"; PYTHONPATH=$PYTHONPATH:$1 "$0" -c "import hostadam, train"; true'
    flags = ["--state-dtype", "BF16", "--max_grad_norm=1e-1"]
    result = run("sh", "-c", script, sys.executable, tmp_path, flags=flags, TMPDIR=str(tmp_path))
    assert result.stdout == "bfloat16 0.1\n" * 2, result.stderr
    assert result.stderr.count("took over torch.optim.adam.Adam") == 2
    assert NOTICE not in result.stderr
    assert not list(tmp_path.glob("hostadam-run-*"))


SPAWNS = (
    "import subprocess, sys; subprocess.run([sys.executable, '-c', '']); sys.exit('last words')"
)


@pytest.mark.parametrize(
    "command",
    [[sys.executable, "-c", SPAWNS], ["sh", "-c", '"$0" -c "$1"; exit 1', sys.executable, SPAWNS]],
    ids=["python", "shell"],
)
def test_a_command_with_no_takeover_says_so_once_at_its_end(tmp_path, command):
    result = run(*command, TMPDIR=str(tmp_path))
    first, second = result.stderr.splitlines()
    assert (result.returncode, result.stdout, first) == (1, "", "last words")
    assert NOTICE in second
    assert not list(tmp_path.glob("hostadam-run-*"))


def test_each_option_of_the_optimizer_is_a_flag_with_a_description(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["run", "--help"])
    text = " ".join(capsys.readouterr().out.split())
    assert "--state_dtype VALUE how the moments are stored" in text
    own = inspect.signature(hostadam.AdamW).parameters.keys()
    for name in own - inspect.signature(torch.optim.AdamW).parameters.keys():
        assert f"--{name.replace('_', '-')}" in text
        assert run_command._help(name), name


def test_a_bad_value_is_refused_before_the_command_starts(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["run", "--state-dtype", "int4", "--", "false"])
    assert "state_dtype must be float32, bfloat16 or int8, but is 'int4'" in capsys.readouterr().err
