"""State of GPU parameters that the program moves to the CPU. torch's own AdamW is the reference."""

import copy
import io
import pickle

import pytest
import torch
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict

import hostadam
from twins import FORMATS, assert_same_bits, through_a_file

pytestmark = pytest.mark.gpu


class Job:
    """One weight on the GPU. With `fused`, torch keeps the count there too."""

    def __init__(self, kind=hostadam.AdamW, dtype=torch.float32, **options):
        torch.manual_seed(0)
        self.model = torch.nn.Linear(64, 64, bias=False).to("cuda", dtype)
        self.optimizer = kind(self.model.parameters(), fused=True, **options)
        self.step()

    @property
    def entry(self):
        return self.optimizer.state[self.model.weight]

    def saved(self):
        return self.optimizer.state_dict()["state"][0]

    def step(self):
        self.model.weight.grad = torch.randn(64, 64).to(self.model.weight)
        self.optimizer.step()


def offloaded(job):
    options = StateDictOptions(cpu_offload=True)
    return get_optimizer_state_dict(job.model, job.optimizer, options=options)["state"]["weight"]


def edit_the_snapshot(job):
    first, second = job.entry["exp_avg"].cpu(), job.saved()["exp_avg"].cpu()
    row = first[1]
    first *= 3
    return first, second, row


def edit_the_state(job):
    found = job.entry["exp_avg"].cpu()
    job.saved()["exp_avg"][::2].zero_()
    return found


def edit_through_numpy(job):
    found = job.entry["exp_avg"].cpu().numpy()
    found += 1
    return torch.from_numpy(found)


def hold_the_live_state_too(job):
    return job.entry["exp_avg"], job.saved()["exp_avg"][3:].T, job.entry["exp_avg"].cpu()


def move_it_away_and_back(job):
    found = job.saved()["exp_avg"].cpu()
    for device in ("cpu", job.model.weight.device):
        job.entry.update({key: value.to(device) for key, value in job.entry.items()})
    return found


def roll_back(job):
    saved = job.optimizer.state_dict()
    saved["state"] = {0: {key: value.cpu() for key, value in saved["state"][0].items()}}
    for _ in range(2):
        job.step()
        job.optimizer.load_state_dict(saved)
    return saved["state"]


PROGRAMS = {
    "state_dict": lambda job: {key: value.cpu() for key, value in job.saved().items()},
    "state": lambda job: {key: value.to("cpu") for key, value in job.entry.items()},
    "detached": lambda job: job.entry["exp_avg"].detach().to(device="cpu", non_blocking=False),
    "flat": lambda job: job.entry["exp_avg"].data.float().view(-1).to(torch.device("cpu")),
    "a row": lambda job: job.entry["exp_avg"][5].cpu(),
    "not moved": lambda job: job.saved()["exp_avg"].to(torch.float32),
    "cpu_offload": offloaded,
    **{f.__name__: f for f in (edit_the_snapshot, edit_the_state, edit_through_numpy)},
    **{f.__name__: f for f in (hold_the_live_state_too, move_it_away_and_back, roll_back)},
}


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("name", PROGRAMS)
def test_what_a_program_keeps_has_torchs_values_after_more_steps(name, overlap):
    def run(job):
        kept = PROGRAMS[name](job)
        job.step()
        job.step()
        return kept, dict(job.saved()), job.model.weight

    theirs = run(Job(torch.optim.AdamW))
    torch.testing.assert_close(run(Job(overlap=overlap)), theirs, check_device=False)


@pytest.mark.parametrize("state_dtype", FORMATS)
def test_only_a_snapshot_that_is_alive_at_the_next_step_costs_a_copy(state_dtype):
    job = Job(dtype=torch.bfloat16, state_dtype=state_dtype)

    def addresses(entry):
        return {key: value.data_ptr() for key, value in entry.items() if key != "step"}

    before, expected = addresses(job.entry), copy.deepcopy(job.saved())
    kept = offloaded(job)
    assert addresses(kept) == before
    del kept["remainder"], expected["remainder"]
    job.step()
    assert [k for k, at in addresses(job.entry).items() if at == before[k]] == ["remainder"]
    assert_same_bits(kept, expected)

    before = addresses(job.entry)
    job.step()
    assert addresses(job.entry) == before


def test_a_save_that_holds_only_the_storage_keeps_its_values():
    job = Job()
    expected, storage = job.entry["exp_avg"].clone(), job.entry["exp_avg"].cpu().untyped_storage()
    job.step()
    assert_same_bits(torch.empty(0).set_(storage).view(64, 64), expected)


def test_decoded_int8_moments_have_snapshots_too():
    job = Job(state_dtype="int8")
    expected = job.entry["exp_avg"].clone()
    job.entry["exp_avg"].cpu().zero_()
    assert_same_bits(job.entry["exp_avg"], expected)


def test_what_is_saved_copied_or_computed_is_a_plain_tensor():
    job = Job()
    for tensor in (job.entry["exp_avg"], job.saved()["step"], job.entry["exp_avg"].cpu()):
        assert b"hostadam" not in pickle.dumps(tensor)
        assert repr(tensor) == repr(tensor.clone())
        for result in (through_a_file(tensor), copy.deepcopy(tensor), tensor * 1):
            assert type(result) is torch.Tensor
            assert_same_bits(result, tensor)
    assert f"{job.entry['step']:.0f}" == "1"
    torch.save(job.optimizer, io.BytesIO())
