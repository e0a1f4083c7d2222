"""The message for a job that runs out of GPU memory. Each job here really does."""

import gc
import subprocess
import sys
import types

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import hostadam
from front_ends import hostadam_run
from hostadam._advice import card, front_ends, out_of_memory

MIB = 1 << 20
# The remedies of each cause have these words, and those of no other.
CAUSES = {
    "fp32": "weights are fp32",
    "weights": "The weights alone",
    "checkpointing": "checkpointing is off",
    "batch": "even with checkpointing",
    "logits": "The logits",
    "offload": "offload_gradients=False",
    "state": "`gpu_state_bytes`",
    "in flight": "`bytes_in_flight`",
    "ddp": "DDP keeps",
    "fsdp1": "under FSDP1",
    "compile": "Compile each block",
    "optimizer": "is not hostadam's",
    "processes": "Other processes",
}
TORCHS_TEXT = (
    "CUDA out of memory. Tried to allocate 112.00 MiB. GPU 0 has a total capacity of 23.64 GiB of "
    "which 50.00 MiB is free. {}Of the allocated memory 10.00 GiB is allocated by PyTorch, and "
    "512 bytes is reserved by PyTorch but unallocated."
)


@pytest.fixture
def dies(monkeypatch):
    """Returns a function that runs a job with some MiB to spare, and returns the message.

    What earlier tests have left on the heap and on the GPU is hidden from the advice.
    """

    def without_the_leftovers(text, read=card.at_the_failure):
        found = read(text)
        return found._replace(
            allocated=found.allocated - allocated,
            cached=found.cached - (reserved - allocated),
            allowed=found.allowed - reserved,
        )

    def run(job, spare_mib):
        gc.collect()
        torch.cuda.empty_cache()
        allowed = torch.cuda.memory_reserved() + spare_mib * MIB
        torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
        try:
            with pytest.raises(torch.OutOfMemoryError) as caught:
                job()
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
        return " ".join(out_of_memory.explain(caught.value).split())

    gc.collect()
    gc.freeze()
    torch.cuda.empty_cache()
    allocated, reserved = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    monkeypatch.setattr(card, "at_the_failure", without_the_leftovers)
    yield run
    gc.unfreeze()


@pytest.fixture
def one_rank():
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def named(message):
    return {cause for cause, words in CAUSES.items() if words in message}


def layers(count=4, dtype=torch.bfloat16, device="cuda"):
    """Each takes 12 MiB in bf16, which torch's allocator does not round up."""
    shapes = [(2048, 3072), (3072, 2048)] * (count // 2)
    return nn.Sequential(
        *(nn.utils.skip_init(nn.Linear, *s, bias=False, dtype=dtype, device=device) for s in shapes)
    )


def backward(model):
    model(torch.ones(1, 2048, dtype=torch.bfloat16, device="cuda")).sum().backward()


@pytest.mark.gpu
@pytest.mark.parametrize(("spare_mib", "cause"), [(60, "fp32"), (30, "weights")])
def test_a_model_that_fails_to_load_is_counted_whole(dies, spare_mib, cause):
    model, unrelated = layers(dtype=torch.float32, device="cpu"), layers(device="cpu")
    message = dies(model.cuda, spare_mib)
    assert named(message) == {cause}
    assert "96 MiB" in message
    assert "being loaded" in message
    assert "set_per_process_memory_fraction allows" in message
    del unrelated


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_a_model_on_the_cpu_counts_only_if_it_was_moved_there_after_the_failure(dies, device):
    class Model(nn.Sequential):
        def forward(self):
            try:
                torch.empty(MIB, device="cuda")
            finally:
                self.cpu()

    message = dies(Model(*layers(2, torch.float32, device)), 1)
    assert ("48 MiB of the weights are fp32" in message) == (device == "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_activations_and_whether_they_are_checkpointed(dies, reentrant):
    class Model(nn.Linear):
        def forward(self, x):
            x = x * self.weight
            for _ in range(8):
                is_plain = reentrant is None
                x = x.sin() if is_plain else checkpoint(torch.sin, x, use_reentrant=reentrant)
            return x

    model = Model(1, 1).cuda()
    message = dies(lambda: model(torch.ones(3 * MIB, device="cuda")), 50)
    assert named(message) == {"checkpointing" if reentrant is None else "batch"}
    assert "in a forward" in message


@pytest.mark.gpu
@pytest.mark.parametrize("spare_mib", [8, 40, 60])
def test_the_logits_are_found_in_the_head_in_the_loss_and_in_backward(dies, spare_mib):
    model = nn.Sequential(nn.Embedding(8192, 4), nn.Linear(4, 8192)).cuda()
    tokens = torch.zeros(768, dtype=torch.long, device="cuda")
    message = dies(lambda t=tokens: nn.functional.cross_entropy(model(t), t).backward(), spare_mib)
    assert named(message) == {"logits"}
    assert "768 tokens over a vocabulary of 8,192 take 24 MiB" in message


@pytest.mark.gpu
def test_gradients_that_a_flag_keeps_on_the_gpu(dies):
    model = layers()
    optimizer = hostadam.AdamW(model.parameters(), offload_gradients=False)
    message = dies(lambda: backward(model), 30)
    assert "offload" in named(message) <= {"offload", "checkpointing"}
    assert "48 MiB of weights, 24 MiB of gradients" in message.replace(" and", ",")
    assert "The gradients need 48 MiB" in message
    del optimizer


@pytest.mark.gpu
def test_a_raised_limit_on_the_gradients_in_flight(dies):
    model = layers()
    for nbytes, is_named in (("1GiB", True), ("512MiB", False)):
        optimizer = hostadam.AdamW(
            model.parameters(),
            offload_gradients=True,
            bytes_in_flight=nbytes,
            accumulation_dtype="float32",
        )
        assert ("in flight" in named(dies(lambda: backward(model), 8))) == is_named
        optimizer.overlap(False)
        del optimizer


@pytest.mark.gpu
@pytest.mark.parametrize("has_stepped", [False, True])
def test_state_that_a_budget_keeps_on_the_gpu(dies, has_stepped):
    model = layers(2)
    optimizer = hostadam.AdamW(model.parameters(), gpu_state_bytes="100MiB")
    backward(model)
    if has_stepped:
        optimizer.step()
    job = (lambda: torch.empty(200 * MIB, device="cuda")) if has_stepped else optimizer.step
    message = dies(job, 4)
    assert "state" in named(message)
    assert f"gives {60 if has_stepped else 100} MiB" in message


@pytest.mark.gpu
def test_an_optimizer_that_was_left_alone_is_named_and_one_that_was_taken_over_is_not(dies):
    model = layers()
    hostadam.enable()
    try:
        optimizers = (
            torch.optim.AdamW(model[:2].parameters()),
            torch.optim.Adamax(model[2:].parameters()),
        )
    finally:
        hostadam.disable()
    backward(model)
    message = dies(optimizers[1].step, 30)
    assert "The optimizer Adamax is not" in message
    assert "The optimizer AdamW" not in message


@pytest.mark.gpu
@pytest.mark.parametrize("cause", ["ddp", "fsdp1"])
def test_wrappers_that_keep_the_gradients(dies, one_rank, cause):
    from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy

    if cause == "ddp":
        model = nn.parallel.DistributedDataParallel(layers())
    else:
        model = FullyShardedDataParallel(layers(), sharding_strategy=ShardingStrategy.NO_SHARD)
    optimizer = hostadam.AdamW(model.parameters(), offload_gradients=cause == "fsdp1")
    assert named(dies(lambda: backward(model), 30)) - {"checkpointing"} == {cause}
    # After a failed backward, FSDP1's hooks keep the model alive for good.
    for param in optimizer.param_groups[0]["params"]:
        param.grad, param.data = None, param.new_empty(0)


@pytest.mark.gpu
def test_a_model_that_is_compiled_whole_and_one_whose_blocks_are(dies):
    whole = torch.compile(layers(), backend="aot_eager")
    assert named(dies(lambda m=whole: backward(m), 30)) == {"compile"}
    del whole
    torch.compiler.reset()
    blocks = layers()
    for block in blocks:
        block.compile(backend="eager")
    assert "compile" not in named(dies(lambda: backward(blocks), 30))


@pytest.mark.parametrize(
    ("more", "held"),
    [
        ("", "13.6 GiB"),
        ("Including non-PyTorch memory, this process has 10.50 GiB memory in use. ", "13.1 GiB"),
        ("Including non-PyTorch memory, this process has 23.59 GiB memory in use. ", None),
        ("10.01 GiB allowed; ", None),
    ],
)
def test_other_processes_are_blamed_only_for_memory_that_the_job_could_have_had(more, held):
    message = out_of_memory.explain(torch.OutOfMemoryError(TORCHS_TEXT.format(more)))
    assert f"hold about {held}" in message if held else "processes" not in named(message)


@pytest.mark.gpu
def test_an_error_without_figures_takes_them_from_the_gpu():
    kept = torch.empty(MIB, device="cuda")
    found = card.at_the_failure("Allocation on device")
    assert found.total == found.allowed == torch.cuda.mem_get_info()[1]
    assert found.allocated >= kept.nbytes


@pytest.mark.parametrize("has_tensors", [False, True])
def test_a_gpu_without_room_for_a_context_is_blamed_on_other_processes(monkeypatch, has_tensors):
    monkeypatch.setattr(card, "is_in_use", lambda: has_tensors)
    message = out_of_memory.explain(RuntimeError("CUDA error: out of memory"))
    assert message is None if has_tensors else "nvidia-smi" in message


def test_only_an_error_that_stands_for_the_failure_is_explained():
    failure = torch.OutOfMemoryError(TORCHS_TEXT.format(""))
    wrapper, repeats, later = RuntimeError("failed"), RuntimeError(f"{failure}!"), KeyError("x")
    wrapper.__cause__ = repeats.__context__ = later.__context__ = failure
    assert out_of_memory.explain(wrapper)
    assert out_of_memory.explain(repeats)
    assert out_of_memory.explain(later) is None
    assert out_of_memory.explain(None) is None


@pytest.mark.parametrize(
    ("packages", "setting"),
    [
        (["transformers", "trl.trainer", "llamafactory.train"], "pure_bf16: true"),
        (["transformers", "trl.trainer"], "dtype: bfloat16"),
        (["trl", "axolotl.core"], "bf16: true"),
        (["trl", "swift.trainers"], "--torch_dtype bfloat16"),
        (["transformers", "lightning.pytorch"], "bf16-true"),
        (["transformers", "diffusers.models"], "torch_dtype=torch.bfloat16"),
        (["diffusers", "library"], "--full_bf16"),
        (["transformers"], "from_pretrained"),
        (["trlx", None], "model.to(torch.bfloat16)"),
    ],
)
def test_the_outermost_front_end_gives_the_setting(monkeypatch, packages, setting):
    if "library" in packages:
        monkeypatch.setitem(sys.modules, "library.train_util", types.ModuleType("train_util"))
    frames = [types.SimpleNamespace(f_globals={"__package__": name}) for name in packages]
    assert setting in front_ends.in_use(frames, []).bf16_weights


JOB = """
import gc, torch
torch.cuda.set_per_process_memory_fraction((60 << 20) / torch.cuda.mem_get_info()[1])
try:
    torch.empty(1 << 30, device="cuda")
except torch.OutOfMemoryError:
    pass
model = torch.nn.Sequential(*(torch.nn.Linear(2048, 3072) for _ in range(4)))
gc.freeze()
model.cuda()
"""


@pytest.mark.gpu
def test_a_job_that_dies_gets_one_message_after_the_traceback():
    launcher = "import subprocess, sys; sys.exit(subprocess.call([sys.executable, *sys.argv[1:]]))"
    command = [*hostadam_run(), sys.executable, "-c", launcher, "-c", JOB]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    before, after = result.stderr.split("hostadam: GPU 0 ran out of memory")
    assert result.returncode == 1
    assert "torch.OutOfMemoryError" in before
    assert named(after) == {"fp32"}
    assert "Traceback" not in after
    assert "hostadam run:" not in after


def test_a_fault_in_the_advice_is_silent_and_so_is_a_session_that_went_on(monkeypatch, capsys):
    failure = torch.OutOfMemoryError(TORCHS_TEXT.format(""))
    monkeypatch.setattr(sys, "last_value", failure, raising=False)
    for owner, name in ((sys, "ps1"), (out_of_memory, "Wreck")):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, None, raising=False)
            out_of_memory._explain_the_last_error(lambda: None)
        assert not capsys.readouterr().err
    out_of_memory._explain_the_last_error(lambda: None)
    assert "ran out of memory" in capsys.readouterr().err


def test_of_the_ranks_on_a_machine_only_the_first_speaks(monkeypatch, tmp_path):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("MASTER_PORT", str(hash(tmp_path)))
    assert [out_of_memory._is_the_first_rank_to_fail() for _ in range(2)] == [True, False]
