"""`hostadam doctor`."""

import pytest
import torch

import hostadam
from hostadam.__main__ import main
from hostadam._cli import doctor
from hostadam._step.request import StepRequest


@pytest.mark.gpu
def test_doctor(capsys):
    main(["doctor"])
    lines = capsys.readouterr().out.splitlines()
    topics = {line[:17].strip() for line in lines}
    assert topics >= {"instruction set", "cores", "NUMA nodes", "memory", "huge pages", "driver"}
    assert topics >= {"torch", "self-test", "speed"}
    assert topics >= {"patch"}


def test_advice_is_printed_only_where_there_is_some(monkeypatch, capsys):
    found = [doctor.Finding("cores", "2", "Add more."), doctor.Finding("torch", "2.16")]
    monkeypatch.setattr(doctor, "findings", lambda: found)
    main(["doctor"])
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines == ["cores 2", "-> Add more.", "torch 2.16"]


def test_doctor_fails_on_a_wrong_update(monkeypatch, capsys):
    monkeypatch.setattr(hostadam._optim.adam, "PLAIN", StepRequest(grad_multiplier=2.0))
    with pytest.raises(SystemExit, match="1"):
        main(["doctor"])
    assert f"FAILED on {torch.device('cpu')}" in capsys.readouterr().out
