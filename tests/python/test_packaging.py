"""A wheel built as `pip install` builds it works away from the checkout, with no compiler."""

import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

from twins import run_python

ROOT = Path(__file__).parents[2]


def test_an_isolated_build_runs_with_an_empty_path(tmp_path):
    build = [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, ROOT]
    subprocess.run(build, check=True)
    (wheel,) = tmp_path.glob("*.whl")
    site = tmp_path / "site"
    zipfile.ZipFile(wheel).extractall(site)
    assert list(site.glob("hostadam/lib/tbb-licence/*"))

    needed = subprocess.check_output(["readelf", "-d", *site.glob("hostadam/*.so")], text=True)
    assert "torch" not in needed
    assert "cuda" not in needed
    code = """if True:
        import sys, torch, hostadam
        param = torch.ones(1 << 20, dtype=torch.bfloat16)
        param.grad = torch.ones_like(param)
        optimizer = hostadam.Adam([param], lr=0.5)
        optimizer.step()
        assert (param == 0.5).all()
        ours = [m for m in open("/proc/self/maps") if "libtbb.so" in m or "hostadam/_core" in m]
        assert ours and all(sys.argv[1] in line for line in ours), ours
    """
    # -S keeps the editable install's import hook out.
    environment = {"PATH": "", "PYTHONPATH": f"{site}:{sysconfig.get_path('platlib')}"}
    subprocess.run([sys.executable, "-S", "-c", code, site], env=environment, cwd=site, check=True)


def test_runs_on_the_older_tbb_of_a_process_that_loaded_one_first():
    (older,) = Path("/usr/lib").glob("*/libtbb.so.12")
    code = """
        import torch
        from twins import Twins
        Twins(torch.clone, shapes=[(1 << 20,)]).train()
        assert "hostadam/lib/libtbb" not in open("/proc/self/maps").read()
    """
    run_python(code, LD_PRELOAD=str(older))
