"""`hostadam convert`. The documented decoding of int8 moments is the reference."""

import argparse
import pickle
from pathlib import Path

import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import hostadam
from distributed_jobs import MOMENTS, Job
from hostadam.__main__ import main
from twins import assert_same_bits, memory, with_float_moments

FIXTURES = Path(__file__).parents[1] / "fixtures"
SMALL = {"state_dtype": "int8", "weight_bits": 24}


def convert(source, target, *flags):
    main(["convert", *flags, str(source), str(target)])
    return target


def contents(folder):
    return {p.relative_to(folder): p.is_file() and p.read_bytes() for p in folder.rglob("*")}


def refusal(capsys, folder, source, target="new"):
    before = contents(folder)
    with pytest.raises(SystemExit):
        convert(folder / source, folder / target)
    assert contents(folder) == before
    return capsys.readouterr().err


@pytest.mark.parametrize("options", [{}, {"state_dtype": "bfloat16"}, SMALL])
def test_torch_goes_on_from_a_trainers_folder_as_hostadam_would(tmp_path, options):
    job, old = Job(hostadam.AdamW, amsgrad=True, **options).train(range(3)), tmp_path / "old"
    (old / "inner").mkdir(parents=True)
    torch.save({"epoch": 2, "optimizer_states": [job.optimizer.state_dict()]}, old / "inner/a.ckpt")
    torch.save(argparse.Namespace(optim="hostadam"), old / "training_args.bin")
    (old / "state.json").write_text("{}")
    before = contents(old)
    after = contents(new := convert(old, tmp_path / "new"))
    assert contents(old) == before
    assert sorted(tmp_path.iterdir()) == [new, old]
    assert [name for name in before if after[name] != before[name]] == [Path("inner/a.ckpt")]

    saved, theirs = torch.load(new / "inner/a.ckpt"), Job(torch.optim.AdamW)
    assert saved["epoch"] == 2
    assert saved["optimizer_states"][0]["param_groups"][0].keys() == {
        *theirs.optimizer.param_groups[0]
    }
    theirs.model.load_state_dict(job.model.state_dict())
    theirs.optimizer.load_state_dict(saved["optimizer_states"][0])
    assert_same_bits(theirs.moments(), job.moments())
    torch.testing.assert_close(*(j.train([3]).model.state_dict() for j in (theirs, job)))


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("kind", [hostadam.AdamW, hostadam.FusedAdam])
def test_torch_resumes_from_a_distributed_checkpoint(tmp_path, kind, flat):
    old = tmp_path / "old"
    job = Job(kind, torch.bfloat16, flat=flat, **SMALL).train(range(3)).save(old)
    (old / "meta.pt").write_text("Lightning keeps a file here.")
    before, new = contents(old), convert(old, tmp_path / "new")
    assert contents(old) == before
    assert (new / "meta.pt").exists()

    theirs = Job(torch.optim.AdamW, flat=flat).resume(new)
    assert_same_bits(theirs.moments(), job.moments())
    assert_same_bits(theirs.model.bfloat16().state_dict(), job.model.state_dict())
    dcp_to_torch_save(new, tmp_path / "whole.pt")
    state = torch.load(tmp_path / "whole.pt")["job"]["optimizer"]
    keys = [k.rpartition(".")[2] for k in state if k.startswith("state.0.weight.")]
    assert set(keys if flat else state["state"]["0.weight"]) == {"step", *MOMENTS}


@pytest.mark.parametrize("name", ["float32", "bfloat16", "int8"])
def test_format_1(tmp_path, name):
    old = torch.load(source := FIXTURES / f"format_1_{name}.pt")["state_dict"]["state"]
    new = torch.load(convert(source, tmp_path / "new"))["state_dict"]["state"]
    low_bits = "remainder", "master"
    for key, entry in old.items():
        expected = {k: v for k, v in with_float_moments(entry).items() if k not in low_bits}
        assert_same_bits(new[key], expected)


def test_format_2(tmp_path):
    for fixture in torch.load(convert(FIXTURES / "format_2.pt", tmp_path / "new")).values():
        entries = fixture["state_dict"]["state"].values()
        for entry, (_, *moments) in zip(entries, fixture["values"], strict=True):
            assert entry.keys() == {"step", *MOMENTS}
            assert_same_bits([entry[key].float() for key in MOMENTS], moments)


def test_another_optimizers_keys_stay(tmp_path):
    other = {"state": {0: {"master": torch.ones(2)}}, "param_groups": [{"params": [0]}]}
    ours = Job(hostadam.AdamW, torch.float16).train([0]).optimizer.state_dict()
    torch.save([ours, other], tmp_path / "old")
    new = torch.load(convert(tmp_path / "old", tmp_path / "new"))
    assert ["master" in saved["state"][0] for saved in new] == [False, True]


@pytest.mark.parametrize("is_distributed", [False, True])
def test_the_state_is_never_in_memory(tmp_path, monkeypatch, is_distributed):
    job = Job(hostadam.AdamW)
    job.model = torch.nn.ParameterList(torch.zeros(1 << 18) for _ in range(48))
    job.optimizer = hostadam.AdamW(job.model.parameters(), state_dtype="int8")
    old = tmp_path / "old"
    job.train([0])
    job.save(old) if is_distributed else torch.save(job.optimizer.state_dict(), old)

    start, peaks, save = memory(), [], torch.save
    monkeypatch.setattr(torch, "save", lambda *a, **k: (save(*a, **k), peaks.append(memory())))
    convert(old, tmp_path / "new")
    # The int8 state alone has 25 MiB, and its floats have 96.
    assert max(peaks) - start < 20 << 20


def test_objects_are_opened_only_on_trust(tmp_path, capsys):
    saved = Job(hostadam.AdamW).train([0]).optimizer.state_dict()
    torch.save({"args": argparse.Namespace(size=3), "optimizer": saved}, tmp_path / "old")
    assert "add --trust" in refusal(capsys, tmp_path, "old")
    new = convert(tmp_path / "old", tmp_path / "new", "--trust")
    assert torch.load(new, weights_only=False)["args"].size == 3


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda d: d["state"][0].pop("moment_scales"), "state.0 is damaged: its state lacks"),
        (lambda d: d["state"][2].update(moment_scales=torch.ones(2)), "state.2 is damaged"),
        (lambda d: d["param_groups"][0].update(hostadam_format=3), "upgrade hostadam"),
        (lambda d: d["param_groups"][0].pop("hostadam_format"), "has no state of hostadam's"),
        (lambda d: d.update(whole=hostadam.AdamW([torch.ones(1)])), "whole pickled optimizer"),
    ],
)
def test_a_bad_checkpoint_is_named_and_leaves_nothing_behind(tmp_path, capsys, damage, message):
    saved = Job(hostadam.AdamW, **SMALL).train([0]).optimizer.state_dict()
    damage(saved)
    torch.save(saved, tmp_path / "old")
    assert message in refusal(capsys, tmp_path, "old")


def test_bad_paths_and_files_that_were_cut_short(tmp_path, capsys):
    job = Job(hostadam.AdamW).train([0]).save(tmp_path / "folder")
    torch.save(job.optimizer.state_dict(), tmp_path / "file")
    (tmp_path / "plain").write_bytes(pickle.dumps({}))
    assert "does not exist" in refusal(capsys, tmp_path, "missing")
    assert "exists already" in refusal(capsys, tmp_path, "file", "file")
    assert "must be outside" in refusal(capsys, tmp_path, "folder", "folder/new")
    assert "cannot write" in refusal(capsys, tmp_path, "file", "missing/new")
    assert "has no state of hostadam's" in refusal(capsys, tmp_path, "plain")
    for name, path in {"file": "file", "folder": "folder/__0_0.distcp"}.items():
        (tmp_path / path).write_bytes((tmp_path / path).read_bytes()[:5000])
        assert f"cannot convert {tmp_path / name}" in refusal(capsys, tmp_path, name)
