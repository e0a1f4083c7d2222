"""bench/gpu.py fits the machine, and one contender's failure costs only its own row."""

import json
import os
import subprocess
import sys

import pytest

from twins import run_python


@pytest.mark.parametrize(
    ("gpu_gb", "host_gb", "millions"),
    [(84, 128, 976), (24, 64, 505), (24, 34, 236), (11.5, 64, 111), (6, 64, None), (84, 8, None)],
)
def test_the_model_fits_the_card_and_the_host(monkeypatch, gpu_gb, host_gb, millions):
    # The benchmarks' harness sets variables for the peers.
    monkeypatch.setattr(os, "environ", dict(os.environ))
    import gpu

    if millions is None:
        with pytest.raises(MemoryError, match="needs a GPU of 12 GB"):
            gpu.largest_model(gpu_gb * 1e9, host_gb * 1e9)
    else:
        size = gpu.largest_model(gpu_gb * 1e9, host_gb * 1e9)
        assert round(size.parameters / 1e6) == millions


@pytest.mark.usefixtures("simulator")
def test_an_exception_or_a_crash_leaves_the_other_rows(tmp_path, pytestconfig):
    code = """
        import os, pathlib, sys
        sys.path.append(sys.argv[1])
        import gpu
        everyone = {name: gpu.Contender(name, gpu.TOY, 1) for name in (gpu.BARE, gpu.OURS)}
        everyone[gpu.ZERO] = gpu.Contender(gpu.ZERO, gpu.TOY._replace(width=-1), 1)
        everyone[gpu.ON_GPU] = gpu.Contender(gpu.ON_GPU, gpu.TOY, 1)
        everyone[gpu.ON_GPU].call(os._exit, 1)
        gpu.measure(everyone, gpu.TOY, "toy", pathlib.Path(sys.argv[2]))
    """
    run_python(code, pytestconfig.rootpath / "bench", tmp_path / "table.json")
    _, bare, ours, raised, crashed, _ = json.loads((tmp_path / "table.json").read_text())
    assert float(ours[1].removeprefix("loss")) < float(bare[1].removeprefix("loss"))
    assert raised[1].startswith("FAILED: RuntimeError")
    assert crashed[1].startswith("FAILED: BrokenProcessPool")


@pytest.mark.usefixtures("simulator")
def test_the_job_for_one_card_learns_with_the_planned_options(tmp_path, pytestconfig):
    command = [sys.executable, pytestconfig.rootpath / "bench/one_card.py", "--toy"]
    subprocess.run([*command, "--json", tmp_path / "rows.json"], check=True)
    command = dict(json.loads((tmp_path / "rows.json").read_text()))["command"]
    page = (pytestconfig.rootpath / "docs/8b-on-one-card.md").read_text()
    assert command.removesuffix("COMMAND") in page
