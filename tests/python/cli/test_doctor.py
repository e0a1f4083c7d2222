"""`hostadam doctor`."""

import re
from types import SimpleNamespace

import pytest
import torch

import hostadam
from hostadam.__main__ import main
from hostadam._cli import doctor
from hostadam._frameworks import table
from hostadam._step.request import StepRequest


@pytest.mark.gpu
def test_doctor(capsys):
    main(["doctor"])
    lines = capsys.readouterr().out.splitlines()
    topics = {line[:17].strip() for line in lines}
    assert topics >= {"instruction set", "cores", "NUMA nodes", "memory", "huge pages", "driver"}
    assert topics >= {"torch", "self-test", "speed"}
    assert "patch" not in topics


def test_a_patch_that_works_is_listed_only_on_request(monkeypatch, capsys):
    statuses = {"dumps": table.Status.APPLIED, "gone": table.Status.MISSING}
    rows = [
        SimpleNamespace(module="json", target=target, reason="to test", status=status)
        for target, status in statuses.items()
    ]
    monkeypatch.setattr(doctor, "table", SimpleNamespace(**{**vars(table), "PATCHES": rows}))
    monkeypatch.setattr(doctor.table, "switch", lambda _: None)
    monkeypatch.setattr(doctor, "_TIMED_ELEMENTS", 1024)
    for flags, listed in ([], ["gone"]), (["--all"], ["dumps", "gone"]):
        main(["doctor", *flags])
        assert re.findall(r"^patch +json\.(\w+)", capsys.readouterr().out, re.M) == listed


def test_advice_is_printed_only_where_there_is_some(monkeypatch, capsys):
    found = [doctor.Finding("cores", "2", "Add more."), doctor.Finding("torch", "2.16")]
    monkeypatch.setattr(doctor, "findings", lambda _: found)
    main(["doctor"])
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines == ["cores 2", "-> Add more.", "torch 2.16"]


def test_doctor_fails_on_a_wrong_update(monkeypatch, capsys):
    monkeypatch.setattr(hostadam._optim.adam, "PLAIN", StepRequest(grad_multiplier=2.0))
    with pytest.raises(SystemExit, match="1"):
        main(["doctor"])
    assert f"FAILED on {torch.device('cpu')}" in capsys.readouterr().out
