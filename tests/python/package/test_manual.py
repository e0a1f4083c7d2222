"""The manual's snippets run, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest

from hostadam.__main__ import main
from hostadam._cli import run
from hostadam._config import Config
from hostadam._placement import search
from hostadam._placement.job import Job, Machine, Model

ROOT = Path(__file__).parents[3]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language):
    pattern = rf"^```{language}\n(.*?)^```"
    return [code for page in PAGES for code in re.findall(pattern, page.read_text(), re.M | re.S)]


@pytest.mark.parametrize("code", blocks("python"), ids=lambda _: "snippet")
def test_python(tmp_path, monkeypatch, code):
    monkeypatch.chdir(tmp_path)
    exec(code, names := {})
    assert names["opt"].updated_elements > 0


@pytest.mark.parametrize("line", re.findall(r"^hostadam (plan .*)", "".join(blocks("sh")), re.M))
def test_plans(capsys, line):
    main(shlex.split(line, comments=True))
    assert "hostadam run" in capsys.readouterr().out


def test_the_readmes_speeds_are_those_of_the_performance_page():
    speeds = re.findall(r"[\d,]+ \(\d+\.\d\d\)", (ROOT / "README.md").read_text())
    assert len(speeds) >= 8
    assert [s for s in speeds if f"| {s} |" not in (ROOT / "docs/performance.md").read_text()] == []


def test_the_readmes_largest_models_are_those_of_the_plan():
    pattern = r"^\| (\d+) GB \| (\d+) GB \| ([\d.]+)B \| ([\d.]+)B \|"
    rows = re.findall(pattern, (ROOT / "README.md").read_text(), re.M)
    assert len(rows) >= 4
    for card, ram, *sizes in rows:
        machine = Machine(gpu_memory=int(card) << 30, host_memory=int(ram) << 30)
        job = Job(Model.of_size(10**9, "bfloat16"), machine)
        most = [search.most_params(job, Config(state_dtype=name)) for name in ("float32", "int8")]
        assert [f"{count // 10**8 / 10}" for count in most] == sizes


@pytest.mark.parametrize("line", re.findall(r"^hostadam run (.*?)-- ", "".join(blocks("sh")), re.M))
def test_the_flags_of_each_recipe(monkeypatch, line):
    commands = []
    monkeypatch.setattr(run, "run", lambda command, _: commands.append(command))
    main(["run", *shlex.split(line), "--", "job"])
    assert commands == [["job"]]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", file.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]
