"""The manual's snippets run, and its links lead somewhere."""

import json
import re
import shlex
from pathlib import Path

import pytest

from hostadam.__main__ import main
from hostadam._cli import run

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


def test_the_readmes_table_is_what_plan_computes(capsys):
    machine = ["--gpu-memory=24GB", "--host-memory=64GB", "--no-accumulate", "--json"]
    found = {}
    for overlap in ("--overlap", "--no-overlap"):
        main(["plan", "--params=8B", overlap, *machine])
        plan = json.loads(capsys.readouterr().out)
        found.update({row["name"]: row for row in (*plan["peers"], *plan["options"])})
    names = ["fused AdamW", "paged_adamw_8bit", "ZeRO-Offload", "no flags"]
    rows = [next(row for name, row in found.items() if name.startswith(start)) for start in names]
    rows.append(found["--overlap --state-dtype int8"])
    table = re.findall(r"(\d+) GiB\D+(\d+) GiB\D+([\d.]+) s", (ROOT / "README.md").read_text())
    assert table == [
        (
            f"{r['gpu_bytes'] / 2**30:.0f}",
            f"{r['host_bytes'] / 2**30:.0f}",
            f"{r['update_seconds']:.1f}",
        )
        for r in rows
    ]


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
