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
NOTICE = "no optimizer was taken over"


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
        "(weight,) = optimizer.param_groups[0]['params']\n"
        "weight.sum().backward()\n"
        "optimizer.step()\n"
        "print(optimizer.state[weight]['exp_avg'].dtype, round(optimizer.stats()['grad_norm']))\n"
    )
    script = '"$0" "$1/train.py"; PYTHONPATH=$PYTHONPATH:$1 "$0" -c "import hostadam, train"; true'
    flags = ["--state-dtype", "BF16", "--max_grad_norm=1e-1"]
    result = run("sh", "-c", script, sys.executable, tmp_path, flags=flags)
    assert result.stdout == "torch.bfloat16 3\n" * 2, result.stderr
    assert result.stderr.count("took over torch.optim.adam.Adam") == 2
    assert NOTICE not in result.stderr


def test_a_script_may_set_pythonpath(tmp_path):
    """The environment's own sitecustomize still runs, once. `-E` ignores the command."""
    (tmp_path / "sitecustomize.py").write_text("print('theirs')")
    report = "import sys; print(any('hostadam/_startup' in entry for entry in sys.path))"
    job = "import torch; print(hasattr(torch.optim.Adam([torch.ones(1)]), 'updated_elements'))"
    script = 'export PYTHONPATH="$1"; "$0" -c "$2"; "$0" -E -c "$3"'
    result = run("sh", "-c", script, sys.executable, tmp_path, job, report)
    assert result.stdout.split() == ["theirs", "True", "False"], result.stderr
    assert subprocess.check_output([sys.executable, "-c", report], text=True) == "False\n"


def test_the_options_survive_deepspeeds_way_to_another_machine():
    """It exports the variables that begin with PYTHON, in double quotes that it does not escape."""
    flags = ["--state-dtype", "int8", "--max-grad-norm", "2"]
    lines = run("env", flags=flags).stdout.splitlines()
    pairs = [line.split("=", 1) for line in lines if line.startswith("PYTHON")]
    exports = "".join(f'export {name}="{value}"; ' for name, value in pairs)
    job = "import torch; torch.optim.Adam([torch.ones(1)])"
    command = ["sh", "-c", f'{exports}"$0" -c "$1"', sys.executable, job]
    result = subprocess.run(command, capture_output=True, text=True)
    assert "(state_dtype=int8, max_grad_norm=2.0)" in result.stderr


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
def test_the_command_has_the_cpus_that_it_was_given_whatever_openmp_binds():
    cpus = sorted(os.sched_getaffinity(0))
    job = "import os; print(sorted(os.sched_getaffinity(0)))"
    result = run(sys.executable, "-c", job, OMP_PROC_BIND="true", OMP_PLACES=f"{{{cpus[0]}}}")
    assert result.stdout == f"{cpus}\n"


SPAWNS = "import subprocess, sys, torch; subprocess.run([sys.executable, '-c', sys.argv[1]])"
BUILDS = "import torch; torch.optim.Adam([torch.ones(1)])"


@pytest.mark.parametrize(
    ("command", "notices"),
    [
        ([sys.executable, "-c", "pass"], 1),
        ([sys.executable, "-c", "1 / 0"], 0),
        ([sys.executable, "-c", SPAWNS, BUILDS], 0),
        (["sh", "-c", '"$0" -c pass; "$0" -c "$1" pass; true', sys.executable, SPAWNS], 1),
    ],
    ids=["nothing", "a crash", "a child's optimizer", "a script"],
)
def test_a_job_with_no_takeover_says_so_once_at_its_end(tmp_path, command, notices):
    assert run(*command, TMPDIR=str(tmp_path)).stderr.count(NOTICE) == notices
    assert not list(tmp_path.glob("hostadam*"))


@pytest.mark.parametrize(
    ("words", "command", "options"),
    [
        ("--overlap true -- job", "job", {"overlap": True}),
        ("--offload-gradients AUTO job", "job", {"offload_gradients": "auto"}),
        ("--overlap -- true", "true", {"overlap": True}),
        ("--overlap job --overlap -- x", "job --overlap -- x", {"overlap": True}),
        ("--offload_gradients False -- job", "job", {"offload_gradients": False}),
        ("--bytes-in-flight 1KiB job", "job", {"bytes_in_flight": 1024}),
    ],
)
def test_a_flag_may_have_a_value(monkeypatch, words, command, options):
    calls = []
    monkeypatch.setattr(run_command, "run", lambda *arguments: calls.append(arguments))
    main(["run", *words.split()])
    assert calls == [(command.split(), options)]


def test_each_option_of_the_optimizer_is_a_flag_with_a_description(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["run", "--help"])
    text = " ".join(capsys.readouterr().out.split())
    assert "--state-dtype VALUE how Adam's two moments are stored" in text
    own = inspect.signature(hostadam.AdamW).parameters.keys()
    for name in own - inspect.signature(torch.optim.AdamW).parameters.keys():
        assert f"--{name.replace('_', '-')}" in text
        assert f"{name}: " in hostadam.AdamW.__doc__


def test_a_bad_value_is_refused_before_the_command_starts(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["run", "--state-dtype", "int4", "--", "false"])
    assert "state_dtype must be float32, bfloat16 or int8, but is 'int4'" in capsys.readouterr().err
