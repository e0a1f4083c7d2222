"""`hostadam doctor`."""

import pytest
import torch

import hostadam
from hostadam.__main__ import main
from hostadam._step.request import StepRequest


@pytest.mark.gpu
def test_doctor(capsys):
    main(["doctor"])
    lines = capsys.readouterr().out.splitlines()
    topics = {line[:17].strip() for line in lines[::2]}
    assert topics >= {"instruction set", "cores", "NUMA nodes", "memory", "huge pages", "driver"}
    assert topics >= {"torch", "self-test", "speed"}
    assert all(line.lstrip().startswith("-> ") for line in lines[1::2])


def test_doctor_fails_on_a_wrong_update(monkeypatch, capsys):
    monkeypatch.setattr(hostadam._optim.adam, "PLAIN", StepRequest(grad_multiplier=2.0))
    with pytest.raises(SystemExit, match="1"):
        main(["doctor"])
    assert f"FAILED on {torch.device('cpu')}" in capsys.readouterr().out
