"""`hostadam plan`."""

import json
import shlex

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hostadam
from hostadam import _options
from hostadam.__main__ import main
from hostadam._cli import quantities, run
from hostadam._placement import search
from hostadam._placement.job import Job, Machine, Model

GIB = 1 << 30
ONE_CARD = ["--params", "8B", "--gpu-memory", "24GB"]
GPT2 = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}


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


@pytest.mark.parametrize(
    ("host", "flags", "bytes_per_parameter"),
    [
        ("128GB", "--accumulation-dtype bfloat16", 12),
        ("96GB", "--state-dtype bfloat16 --accumulation-dtype bfloat16", 8),
        ("64GB", "--state-dtype int8 --accumulation-dtype bfloat16", 6.125),
        ("56GB", "--state-dtype int8 --weight-bits 24 --accumulation-dtype bfloat16", 5.125),
        ("48GB", "--state-dtype int8 --weight-bits 16 --accumulation-dtype bfloat16", 4.125),
    ],
)
def test_8b_on_one_card(plan, host, flags, bytes_per_parameter):
    result = plan(*ONE_CARD, "--host-memory", host)
    assert shlex.split(result["command"]) == f"hostadam run --overlap {flags} -- COMMAND".split()
    best = result["best"]
    assert best["host_bytes"] == 8e9 * bytes_per_parameter + (96 << 20)
    assert best["gpu_bytes"] + best["activation_bytes"] == 23 * GIB
    assert any("least exact" in note for note in result["notes"]) == ("bits 16" in flags)
    assert [peer["short_of"] for peer in result["peers"]] == [["GPU"], ["GPU"], ["host"]]


def test_hostadam_run_takes_the_command(plan, monkeypatch):
    monkeypatch.setattr(run, "run", lambda *arguments: calls.append(arguments))
    result, calls = plan("--params", "8B", "--gpu-memory", "40GB", "--host-memory", "50GB"), []
    main(shlex.split(result["command"])[1:])
    ((command, options),) = calls
    optimizer = hostadam.AdamW([torch.ones(1)], **options)
    assert (command, len(options)) == (["COMMAND"], 5)
    assert optimizer.param_groups[0]["weight_bits"] == result["best"]["weight_bits"]


def test_the_text_has_the_command_the_headroom_the_peers_and_the_warning(text_of):
    text = text_of(*ONE_CARD, "--host-memory", "64GB")
    for part in (
        "8B bfloat16 parameters, with 8 x 2,048 tokens a step on 1 GPU of 24.0 GiB and 64.0 GiB",
        "hostadam run --overlap --state-dtype int8 --accumulation-dtype bfloat16 -- COMMAND",
        "leaves 6.5 GiB for activations",
        "On the host, 16.9 GiB stay free",
        "paged_adamw_8bit",
        "ZeRO-Offload, stage 2",
        "Under `bf16: true`",
    ):
        assert part in text
    text = text_of("--params", "1e12", "--gpu-memory", "80GB", "--host-memory", "64TB")
    assert text.startswith("1T bfloat16")
    assert "Nothing fits: the job is short of GPU memory" in text


def test_memory_that_is_filled_to_the_last_byte_does_not_fit(plan):
    needed = plan(*ONE_CARD, "--host-memory", "1TB")["best"]["host_bytes"]
    assert plan(*ONE_CARD, "--host-memory", needed)["options"][0]["short_of"] == ["host"]
    assert plan(*ONE_CARD, "--host-memory", needed, "--host-headroom", 0)["options"][0]["fits"]


def test_a_large_card_keeps_the_gradients_and_some_state(plan):
    job = ["--params", "8B", "--host-memory", "256GB", "--tokens", 512, "--micro-batches", 16]
    small, large = (plan(*job, "--gpu-memory", size)["best"] for size in ("24GB", "80GB"))
    assert (small["offload_gradients"], large["offload_gradients"]) == (True, False)
    assert (small["gpu_state_bytes"], large["gpu_state_bytes"] > 30 * GIB) == (0, True)
    assert 20 * GIB <= large["activation_bytes"] < 21 * GIB
    assert large["host_bytes"] < 0.6 * small["host_bytes"]
    assert large["step_seconds"] < 0.5 * small["step_seconds"]


def test_each_micro_batch_pays_for_its_gradients(plan):
    """With few tokens the link and the RAM bound the step, so it is hand arithmetic."""
    job = [*ONE_CARD, "--host-memory", "64GB", "--tokens", 16, "--host-bandwidth", 1000]
    seconds = [plan(*job, "--micro-batches", n)["best"]["step_seconds"] for n in (10, 20)]
    assert (seconds[1] - seconds[0]) / 10 == pytest.approx(2 * 8e9 / 25e9, rel=0.03)


def test_a_budget_is_no_larger_than_the_state(plan):
    best = plan("--params", "1B", "--gpu-memory", "80GB", "--host-memory", "64GB")["best"]
    assert 12e9 < best["gpu_state_bytes"] < 14e9
    assert best["host_bytes"] == 96 << 20


def test_it_shards_where_that_helps_and_keeps_to_what_it_is_given(plan):
    job = ["--params", "13B", "--gpus", "8", "--gpu-memory", "40GB", "--host-memory", "170GB"]
    assert plan(*job)["best"]["sharding"] == "fsdp"
    assert plan(*job, "--sharding", "DDP")["command"] is None
    zero = plan(*job, "--sharding", "ZeRO-3", "--no-overlap")
    assert zero["command"] == "hostadam run --state-dtype bfloat16 -- COMMAND"
    assert zero["best"]["host_bytes"] == 13e9 * 10 + 8 * (96 << 20)
    assert zero["peers"][2]["host_bytes"] == 13e9 * 18


@given(
    st.floats(7, 12),
    st.sampled_from(["bfloat16", "float16", "float32"]),
    st.integers(1, 8),
    st.booleans(),
    st.integers(1, 80),
    st.integers(0, 2000),
)
def test_the_best_option_is_never_left_out(digits, dtype, gpus, accumulates, gpu_gib, host_gib):
    job = Job(Model.of_size(round(10**digits), dtype), Machine(gpus), micro_batches=1 + accumulates)
    room = search.Room(gpu_gib * GIB, host_gib * GIB)
    ranked = search.ranked([job, job._replace(sharding="fsdp")], room, [True, False])
    fitting = [
        [option for option in options if not room.short_of(option.cost)][:1]
        for options in (ranked, search.alternatives(ranked, room))
    ]
    assert fitting[0] == fitting[1]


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
        (["--params", "7B", "--gpus", "2", "--sharding", "zero2", "--overlap"], "needs --sharding"),
        (["/no/such/folder"], "cannot read the model '/no/such/folder': there is no such"),
        ([], "one of the arguments model --params is required"),
    ],
)
def test_bad_arguments(capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        main(["plan", *arguments])
    assert message in capsys.readouterr().err
