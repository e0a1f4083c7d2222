"""`hostadam plan`."""

import functools
import json
import shlex
import sys
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hostadam import _options
from hostadam.__main__ import main
from hostadam._cli import quantities, run, this_machine
from hostadam._config import Config
from hostadam._placement import cost, search
from hostadam._placement.job import Job, Machine, Model

GIB = 1 << 30
ONE_CARD = ["--params", "8B", "--gpu-memory", "24GB"]
GPT2 = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}
LLAMA_8B = {
    "model_type": "llama",
    "dtype": "bfloat16",
    "vocab_size": 128256,
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
}
RING = 96 << 20


@pytest.fixture
def plan(capsys):
    def call(*arguments):
        main(["plan", *map(str, arguments), "--json"])
        return json.loads(capsys.readouterr().out)

    return call


@pytest.fixture
def text_of(capsys):
    def call(*arguments):
        main(["plan", *map(str, arguments)])
        return " ".join(capsys.readouterr().out.split())

    return call


@pytest.fixture
def folder_with(tmp_path):
    def write(settings, name="config.json"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps(settings))
        return tmp_path

    return write


@pytest.mark.parametrize(
    ("host", "flags", "state_bytes"),
    [
        ("128GB", "", 10),
        ("96GB", "--state-dtype bfloat16", 6),
        ("64GB", "--state-dtype int8", 4.125),
        ("56GB", "--state-dtype int8 --weight-bits 24", 3.125),
        ("48GB", "--state-dtype int8 --weight-bits 16", 2.125),
    ],
)
def test_8b_on_one_card(plan, host, flags, state_bytes):
    result = plan(*ONE_CARD, "--host-memory", host)
    assert shlex.split(result["command"]) == f"hostadam run {flags} -- COMMAND".split()
    best = result["best"]
    expected = 8e9 * (state_bytes + 2 * best["offloaded_share"]) + RING
    assert (best["host_bytes"], best["offloaded_share"] > 0.9) == (pytest.approx(expected), True)
    assert any("least exact" in note for note in result["notes"]) == ("bits 16" in flags)
    assert [peer["short_of"] for peer in result["peers"]] == [["GPU"], ["GPU"], ["host"]]


def test_hostadam_run_takes_the_command(plan, monkeypatch):
    monkeypatch.setattr(run, "run", lambda *arguments: calls.append(arguments))
    job = ["--params", "8B", "--gpu-memory", "48GB", "--host-memory", "48GB", "--micro-batches", 1]
    result, calls = plan(*job), []
    main(shlex.split(result["command"])[1:])
    ((command, options),) = calls
    assert command == ["COMMAND"]
    assert options == {"state_dtype": "int8", "overlap": True, "gpu_state_bytes": "auto"}


def test_the_text_has_the_command_both_times_the_peers_and_the_warning(text_of):
    text = text_of(*ONE_CARD, "--host-memory", "64GB")
    for part in (
        "8B bfloat16 parameters, 8 x 2,048 tokens a step, 1 GPU of 24.0 GiB, 64.0 GiB of RAM",
        "hostadam run --state-dtype int8 -- COMMAND",
        "about 11.9 s (1,374 tokens a second), against 8.95 s without offload, which is 75%",
        "3.5 GiB of checkpointed activations",
        "the job 16.9 GiB more RAM",
        "no: GPU paged_adamw_8bit",
        "no: RAM ZeRO-Offload, stage 2",
        "Under `bf16: true`",
    ):
        assert part in text


@pytest.mark.parametrize(
    "arguments",
    [
        "--params 8B --gpu-memory 24GB --host-memory 48GB",
        "--params 8B --gpu-memory 80GB --host-memory 28GB --micro-batches 1",
        "--params 8B --unified-memory 72GB",
        "--params 70B --gpu-memory 24GB --host-memory 1TB --gpus 2",
        "--params 30B --gpu-memory 24GB --host-memory 200GB --gpus 8",
    ],
)
def test_the_answer_fits_on_one_screen(capsys, arguments):
    main(["plan", *arguments.split()])
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) <= 24
    assert max(map(len, lines)) <= 100


def test_gradients_leave_as_far_as_they_must():
    model = Model([GIB // 2, *[GIB // 8] * 28], "bfloat16")

    def on_a_card(gib, **options):
        job = Job(model, Machine(gpu_memory=gib * GIB), given_activations=4 * GIB)
        return cost.with_hostadam(job, Config(**options))

    # CUDA, the weights, the activations with their margin and the largest gradient take 15 GiB.
    assert on_a_card(24) == on_a_card(24, offload_gradients=False)
    staying_gib = 20 - 15 - 20 / 32 - 1 - 20 / 64
    assert on_a_card(20).offloaded_share == 1 - staying_gib / 8
    assert on_a_card(20).host_bytes - on_a_card(24).host_bytes == (8 - staying_gib) * GIB
    assert on_a_card(16).offloaded_share == 1
    assert on_a_card(80, accumulation_dtype="float32").host_bytes == 14 * 4 * GIB + RING
    assert on_a_card(20, gpu_state_bytes="auto") == on_a_card(20)
    assert on_a_card(32, gpu_state_bytes="auto") == on_a_card(32, gpu_state_bytes=int(7.2 * GIB))


def test_a_bfloat16_sum_is_suggested_for_fp32_weights(plan):
    job = ["--params", "4B", "--dtype", "fp32", "--gpu-memory", "24GB", "--host-memory", "58GB"]
    assert plan(*job)["command"] == "hostadam run --accumulation-dtype bfloat16 -- COMMAND"


def test_overlap_is_added_only_where_it_gains(plan):
    job = [*ONE_CARD, "--host-memory", "128GB", "--host-bandwidth", 200, "--micro-batches"]
    assert [plan(*job, count)["best"]["overlap"] for count in (1, 16)] == [True, False]
    assert plan(*job, 16, "--overlap")["command"] == "hostadam run --overlap -- COMMAND"


def test_memory_that_is_filled_to_the_last_byte_does_not_fit(plan):
    needed = plan(*ONE_CARD, "--host-memory", "1TB")["best"]["host_bytes"]
    assert plan(*ONE_CARD, "--host-memory", needed)["best"]["name"] != "no flags"
    exactly = plan(*ONE_CARD, "--host-memory", needed, "--host-headroom", 0)
    assert exactly["best"]["name"] == "no flags"


def test_the_room_for_activations_follows_the_tokens_and_not_the_card(plan):
    assert plan("--params", "12B", "--gpu-memory", "32GB", "--host-memory", "256GB")["best"]
    job = [*ONE_CARD, "--host-memory", "128GB", "--tokens"]
    reason = plan(*job, 8192)["why_nothing_fits"]
    most = int(reason.removesuffix(".").rpartition("It would fit with --tokens ")[2])
    assert [bool(plan(*job, tokens)["best"]) for tokens in (most, most + 64)] == [True, False]
    assert plan(*job, 8192, "--activations", "4GB")["best"]


def test_it_says_why_nothing_fits(text_of):
    text = text_of("--params", "13B", "--gpu-memory", "24GB", "--host-memory", "64TB")
    assert "Nothing fits. The weights alone take 24.2 GiB of each GPU" in text
    assert not any(word in text for word in ("headroom", "--activations", "--tokens"))
    text = text_of(*ONE_CARD, "--host-memory", "32GB")
    assert "needs at least 47.2 GiB of RAM. In the smallest formats, about 6.02B parameters" in text


def test_a_large_card_keeps_the_gradients_and_some_state(plan):
    job = ["--params", "8B", "--host-memory", "256GB", "--tokens", 512, "--micro-batches", 16]
    small, large = (plan(*job, "--gpu-memory", size)["best"] for size in ("24GB", "80GB"))
    assert (small["offloaded_share"] > 0.5, large["offloaded_share"]) == (True, 0)
    assert (small["gpu_state_bytes"], large["gpu_state_bytes"]) == (0, "auto")
    assert large["host_bytes"] < 0.5 * small["host_bytes"]
    assert large["step_seconds"] < 0.6 * small["step_seconds"]


def test_each_micro_batch_pays_for_its_gradients(plan):
    """With few tokens the link and the RAM bound the step, so it is hand arithmetic."""
    job = [*ONE_CARD, "--host-memory", "64GB", "--tokens", 16, "--host-bandwidth", 1000]
    job += ["--activations", "5GB", "--no-overlap"]
    seconds = [plan(*job, "--micro-batches", n)["best"]["step_seconds"] for n in (10, 20)]
    assert (seconds[1] - seconds[0]) / 10 == pytest.approx(2 * 8e9 / 25e9, rel=0.03)


def test_it_says_when_an_optimizer_on_the_gpu_fits_and_is_faster(text_of):
    small, middle, large = (
        text_of("--params", size, "--gpu-memory", "24GB", "--host-memory", "128GB")
        for size in ("1B", "3B", "8B")
    )
    assert "does not need hostadam: fused AdamW fits" in small
    assert "paged_adamw_8bit fits and is faster, but" in middle
    assert "faster" not in large


def test_it_shards_where_that_helps_and_keeps_to_what_it_is_given(plan):
    job = ["--params", "13B", "--gpus", "8", "--gpu-memory", "40GB", "--host-memory", "170GB"]
    assert plan(*job)["best"]["sharding"] == "fsdp"
    assert plan(*job, "--sharding", "DDP")["command"] is None
    zero = plan(*job, "--sharding", "ZeRO-3", "--no-overlap")
    assert zero["command"] == "hostadam run --state-dtype bfloat16 -- COMMAND"
    assert zero["best"]["host_bytes"] == 13e9 * 10 + 8 * RING
    assert zero["peers"][2]["host_bytes"] == 13e9 * 18


@settings(max_examples=25)
@given(
    st.floats(7, 11.5),
    st.sampled_from(["bfloat16", "float16", "float32"]),
    st.integers(1, 8),
    st.integers(1, 80),
    st.integers(0, 2000),
)
def test_the_best_that_fits_is_chosen_and_shown(digits, dtype, gpus, gpu_gib, host_gib):
    machine = Machine(gpus, gpu_memory=gpu_gib * GIB, host_memory=host_gib * GIB)
    job = Job(Model.of_size(round(10**digits), dtype), machine)
    ranked = search.ranked([job, job._replace(sharding="fsdp")], [False, True])
    fitting = [
        [option for option in options if not option.short_of][:1]
        for options in (ranked, search.alternatives(ranked, search.nearest(ranked)))
    ]
    assert fitting[0] == fitting[1]


def test_swap_is_not_counted(plan, machine):
    machine.write({"proc/meminfo": "MemAvailable: 1048576 kB\nSwapFree: 999999999 kB"})
    assert plan(*ONE_CARD)["host_memory"] == GIB


def test_a_unified_memory_counts_once(plan, machine, monkeypatch):
    assert plan("--params", "8B", "--gpu-memory", "48GB", "--host-memory", "48GB")["best"]
    assert plan("--params", "8B", "--unified-memory", "48GB")["best"] is None
    machine.write({"proc/meminfo": f"MemAvailable: {48 << 20} kB"})
    monkeypatch.setattr(this_machine, "is_unified", lambda: True)
    monkeypatch.setattr(this_machine, "gpu_memory", lambda: None)
    assert plan("--params", "8B")["options"][0]["short_of"] == ["unified"]


def test_the_rates_are_measured_only_for_this_machines_gpu(plan, monkeypatch):
    monkeypatch.setattr(this_machine, "RATES", dict.fromkeys(this_machine.RATES, lambda: 7e9))
    monkeypatch.setattr(this_machine, "gpu_memory", lambda: 24 * GIB)
    here = plan("--params", "1B", "--link-bandwidth", "12GB/s")
    assert [here[name] for name in this_machine.RATES] == [7e9, 12e9, 7e9, 7e9]
    assert plan(*ONE_CARD)["host_bandwidth"] == 60e9
    monkeypatch.setattr(this_machine, "gpu_memory", lambda: None)
    assert plan("--params", "1B")["host_bandwidth"] == 60e9


@pytest.mark.gpu
def test_it_plans_for_the_gpu_here(plan):
    threads, result = torch.get_num_threads(), plan("--params", "100M")
    assert result["gpu_memory"] == torch.cuda.get_device_properties(0).total_memory
    assert result["measured_rates"] == list(this_machine.RATES)
    assert torch.get_num_threads() == threads


def test_lora_trains_only_the_adapters(plan, folder_with):
    result = plan(folder_with(LLAMA_8B), "--lora", 16, "--gpu-memory", 24, "--host-memory", 8)
    # These are the rows and columns of the four matrices of attention and the three of the MLP.
    sides = 2 * (4096 + 4096) + 2 * (4096 + 1024) + 3 * (4096 + 14336)
    assert result["trained_params"] == 16 * sides * 32
    assert result["best"]["host_bytes"] == 8 * result["trained_params"] + RING
    assert result["faster_on_the_gpu"].startswith("fused AdamW")


@pytest.mark.parametrize(
    ("quantization", "bits"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True, "load_in_8bit": False}, 4),
        ({"quant_method": "gptq", "bits": 3}, 3),
        ({"quant_method": "fp8"}, 8),
    ],
)
def test_quantized_weights_are_frozen_and_smaller(plan, folder_with, capsys, quantization, bits):
    job = ["--gpu-memory", "24GB", "--host-memory", "128GB"]
    plain = plan(folder_with(LLAMA_8B), *job, "--lora", 8)["best"]["gpu_bytes"]
    job.append(folder_with({**LLAMA_8B, "quantization_config": quantization}))
    saved = plain - plan(*job, "--lora", 8)["best"]["gpu_bytes"]
    assert saved == pytest.approx(6.98e9 * (16 - bits - 0.25) / 8, rel=0.01)
    assert "as if they were not quantized" in plan(*job, "--dtype", "bf16")["notes"][0]
    with pytest.raises(SystemExit, match="2"):
        plan(*job)
    assert f"are quantized with {quantization['quant_method']}, so" in capsys.readouterr().err


def test_a_diffusers_pipeline_gives_its_denoiser(plan, folder_with, monkeypatch, capsys):
    class Denoiser(torch.nn.Linear):
        @classmethod
        def from_config(cls, settings):
            return cls(settings["width"], settings["width"], bias=False)

    folder_with({"_class_name": "Denoiser", "width": 100_000}, "unet/config.json")
    index = {"_class_name": "Pipeline", "transformer": [None, None], "unet": ["diffusers", "?"]}
    folder = folder_with(index, "model_index.json")
    diffusers = SimpleNamespace(ModelMixin=torch.nn.Module, Denoiser=Denoiser)
    monkeypatch.setitem(sys.modules, "diffusers", diffusers)
    for path in (folder, folder / "unet", folder / "model_index.json"):
        result = plan(path, "--gpu-memory", "24GB")
        assert (result["params"], "denoiser" in result["notes"][0]) == (10**10, True)
    monkeypatch.setitem(sys.modules, "diffusers", None)
    with pytest.raises(SystemExit, match="2"):
        plan(folder)
    assert "needs the package diffusers" in capsys.readouterr().err


@pytest.mark.parametrize("text", ["7B", "7e+09", "7E9", "7,000,000,000", "7_000 m", ".007t"])
def test_counts(text):
    assert quantities.count(text) == 7 * 10**9


@pytest.mark.parametrize("text", ["24GB", "24 gb", "24G", "24Gi", "24GiB", "24", "25,769,803,776"])
def test_memory_is_in_gib(text):
    assert quantities.memory(text) == 24 * GIB


def test_short_counts():
    counts = [12, 124_439_808, 999_600_000, 8.03e9, 1e12, 2e15]
    assert list(map(_options.shortened, counts)) == ["12", "124M", "1B", "8.03B", "1T", "2000T"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_with_no_weights_gives_the_size_and_the_dtype(plan, tmp_path, encoding):
    file = tmp_path / "config.json"
    file.write_text(json.dumps(GPT2), encoding)
    plan = functools.partial(plan, "--gpu-memory", "24GB")
    result = plan(tmp_path)
    assert (result["params"], result["largest_tensor"]) == (124_439_808, 50257 * 768)
    assert (result["dtype"], result["is_tied"]) == ("float32", True)
    file.write_text(json.dumps({**GPT2, "torch_dtype": "float16"}), encoding)
    assert (plan(file)["dtype"], plan(file, "--dtype", "BF16")["dtype"]) == ("float16", "bfloat16")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"model_type": "llama", "hidden_act": "SILU"}', "does not know its hidden_act 'SILU'"),
        ('{"model_type": "lama"}', "does not know its model_type 'lama'"),
        ('{"model_type": "gpt2", "n_head": 7}', "building it raised ValueError: `embed_dim` must"),
        ('{"model_type": "gpt2", "dtype": "int8"}', "its dtype is 'int8'"),
        ('{"model_type": "gpt2",}', "is not valid JSON"),
        ("[]", "has no model_type"),
        ('{"model_type": "mine", "auto_map": {}}', "does not run the model's own code"),
        (
            '{"model_type": "vit", "auto_map": {"AutoModelForCausalLM": "code.Mine"}}',
            "does not run the model's own code",
        ),
    ],
)
def test_a_config_that_cannot_be_read_is_explained(capsys, tmp_path, content, message):
    (tmp_path / "config.json").write_text(content)
    with pytest.raises(SystemExit, match="2"):
        main(["plan", str(tmp_path)])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--params", "7,5B"], "is not a count"),
        (["--params", "7B", "--gpus", "0"], "is not a count"),
        (["--params", "7B", "--gpu-memory", "40 cards"], "is not a size"),
        (["--params", "7B", "--host-bandwidth", "0"], "is not a rate"),
        ([*ONE_CARD, "--gpus", "2", "--sharding", "zero2", "--overlap"], "needs --sharding"),
        ([*ONE_CARD, "--base-bits", "4"], "--base-bits needs --lora"),
        ([*ONE_CARD, "--unified-memory", "64GB"], "--unified-memory replaces"),
        (["/no/such/folder"], "cannot read the model '/no/such/folder': there is no such"),
        ([], "one of the arguments model --params is required"),
    ],
)
def test_bad_arguments(capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        main(["plan", *arguments])
    assert message in capsys.readouterr().err
