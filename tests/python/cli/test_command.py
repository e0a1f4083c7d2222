"""`hostadam run`."""

import os
import signal
import subprocess
import sys

import pytest

RUN = [sys.executable, "-m", "hostadam", "run", "--"]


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


def test_python_keeps_its_path_and_its_own_sitecustomize_and_imports_nothing_heavy(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('theirs')")
    (tmp_path / "mine.py").write_text("import sys; print('torch' in sys.modules)")
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    output = subprocess.check_output(
        [*RUN, sys.executable, "-m", "mine"], env=environment, text=True
    )
    assert output.split()[-2:] == ["theirs", "False"]
