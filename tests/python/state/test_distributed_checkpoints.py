"""torch.distributed.checkpoint in one process. tests/ranks/test_resharding.py has the shards."""

import gc

import pytest
import torch
import torch.distributed.checkpoint as dcp

import hostadam
from distributed_jobs import MOMENTS, Job
from twins import assert_same_bits, through_a_file

FORMATS = {
    "default": {},
    "bfloat16": {"state_dtype": "bfloat16", "weight_bits": 16, "seed": 3},
    "int8": {"state_dtype": "int8", "weight_bits": 24},
}


def start(name, **options):
    kind = torch.optim.AdamW if name == "torch" else hostadam.AdamW
    return Job(kind, torch.bfloat16, **FORMATS.get(name, {}), **options)


@pytest.mark.parametrize(("flat", "partial"), [(False, False), (False, True), (True, False)])
@pytest.mark.parametrize("new", FORMATS)
@pytest.mark.parametrize("old", ["torch", *FORMATS])
def test_any_checkpoint_resumes_in_any_format(tmp_path, old, new, flat, partial):
    source = start(old, flat=flat, lr=0.25).train(range(3)).save(tmp_path)
    # This one has stepped, so any array that the load passes over would show.
    resumed = start(new, flat=flat).train([9]).resume(tmp_path, partial)
    assert resumed.optimizer.param_groups[0]["lr"] == 0.25
    for ours, theirs in zip(resumed.moments(), source.moments(), strict=True):
        rtol = {"default": 0, "bfloat16": 2**-8, "int8": 2**-4}[new]
        torch.testing.assert_close(ours, theirs, rtol=rtol, atol=rtol * 2**-12)

    expected = start(new)
    expected.optimizer.load_state_dict(through_a_file(source.optimizer.state_dict()))
    assert_same_bits(resumed.entries(), expected.entries())


def test_plain_fp32_goes_on_as_it_would_have_with_torch(tmp_path):
    source = Job(torch.optim.AdamW).train(range(3)).save(tmp_path)
    resumed = Job(hostadam.AdamW).resume(tmp_path)
    torch.testing.assert_close(
        *(j.train(range(3, 5)).model.state_dict() for j in (resumed, source))
    )


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("step", [7, torch.tensor(2.0**24 + 1, dtype=torch.float64)])
@pytest.mark.parametrize("keys", [MOMENTS, MOMENTS[:1]])
def test_an_entry_that_the_program_has_filled_resumes(tmp_path, name, step, keys):
    source = start(name).train([0])
    param = source.model[0].weight
    if keys == MOMENTS:
        source.optimizer.state[param].clear()
    source.optimizer.state[param].update({k: torch.rand_like(param) for k in keys}, step=step)
    source.save(tmp_path)
    resumed = start(name).resume(tmp_path)
    for job in (source, resumed):
        job.train([1])
    assert_same_bits(resumed.model.state_dict(), source.model.state_dict())
    assert float(resumed.entries()[0]["step"]) == float(source.entries()[0]["step"])


def test_bitsandbytes_checkpoint_resumes(tmp_path):
    bnb = pytest.importorskip("bitsandbytes")
    source, resumed, expected = Job(bnb.optim.AdamW8bit), start("int8"), start("int8")
    source.train(range(2)).save(tmp_path)
    resumed.resume(tmp_path, partial=True)
    expected.optimizer.load_state_dict(source.optimizer.state_dict())
    assert_same_bits(resumed.entries(), expected.entries())


def test_torchs_optimizer_still_misses_its_keys_in_int8_state(tmp_path):
    start("int8").train([0]).save(tmp_path)
    with pytest.raises(dcp.CheckpointException, match=r"Missing key .*exp_avg"):
        start("torch").resume(tmp_path)


def test_moments_of_another_shape_are_named(tmp_path):
    source = start("torch").train([0])
    source.optimizer.state[source.model[0].weight]["exp_avg"] = torch.ones(3)
    source.save(tmp_path)
    with pytest.raises(dcp.CheckpointException, match=r"0\.weight\.exp_avg has shape \[3\], not"):
        start("int8").resume(tmp_path, partial=True)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "flat"), [("int8", False), ("default", True)])
def test_the_record_of_state_on_the_gpu_is_read_if_it_is_there(tmp_path, name, flat):
    def begin(has_record):
        gc.collect()
        job = start(name, device="cuda", flat=flat, gpu_state_bytes="100KiB").train([0])
        saved = job.optimizer.state_dict()
        if has_record:
            saved["param_groups"][0]["hostadam_gpu_state"] = [2]
            job.optimizer.load_state_dict(saved)
        return job

    def outcome(job):
        """All optimizers share the budget, so each is dropped before the next one starts."""
        return [any(v.is_cuda for v in entry.values()) for entry in job.entries()], job.moments()

    places = []
    for has_record in (False, True):
        folder = tmp_path / str(has_record)
        expected = outcome(begin(has_record).train([1]).save(folder))
        assert_same_bits(outcome(begin(not has_record).resume(folder)), expected)
        places.append(expected[0])
    assert places[0] != places[1]
