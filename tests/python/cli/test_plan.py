"""`hostadam plan`."""

import json

import pytest

from hostadam.__main__ import main
from twins import run_python


@pytest.fixture
def plan(capsys):
    def run(*arguments):
        main(["plan", *map(str, arguments), "--json"])
        return json.loads(capsys.readouterr().out)

    return run


@pytest.mark.usefixtures("simulator")
def test_the_host_figure_is_within_five_percent_of_the_measured_one():
    run_python("""
        import torch, hostadam
        from hostadam._cli import sizing
        from twins import memory
        hostadam.AdamW([torch.ones(1)])
        for dtype in sizing.WEIGHT_BYTES:
            param = torch.ones(1 << 27, dtype=getattr(torch, dtype), device="cuda")
            param.grad = param.detach()
            for option in sizing.options(sizing.Job(1 << 27, dtype, 1, "ddp", False))[1:]:
                model = type("Model", (), {"parameters": lambda: [param]})
                start = memory()
                optimizer = eval(option.use)
                optimizer.step()
                assert abs((memory() - start) / option.host_bytes - 1) < 0.05, (dtype, option)
                del optimizer
    """)


@pytest.mark.parametrize("accumulates", [False, True])
def test_overlap_moves_the_gradients_to_the_host(plan, accumulates):
    arguments = ["--params", "7B", *["--accumulate"] * accumulates]
    plain, overlapped = (plan(*arguments, *more)["options"][1] for more in ([], ["--overlap"]))
    assert overlapped["gpu_bytes"] == 14e9 + (512 << 20)
    assert overlapped["host_bytes"] - plain["host_bytes"] == 7e9 * (4 if accumulates else 2)


def test_what_fits_and_what_to_use(plan, capsys):
    arguments = ["--params", "7b", "--gpus", "4", "--gpu-memory", "24 GB", "--sharding", "FSDP"]
    result = plan(*arguments, "--host-memory", "48GiB")
    rows = [(o["gpu_bytes"], o["host_bytes"] // 10**9, o["short_of"]) for o in result["options"]]
    assert rows == [(28e9, 0, ["GPU"]), (7e9, 70, ["host"]), (7e9, 42, [])]
    assert result["use"] == 'hostadam.AdamW(model.parameters(), state_dtype="bfloat16")'
    main(["plan", *arguments, "--host-memory", "1GB"])
    text = capsys.readouterr().out
    assert "Activations are not counted" in text
    assert "Use: more memory" in text


def test_a_model_folder_with_no_weights(plan, tmp_path):
    config = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert plan(tmp_path)["params"] == 124_439_808


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--params", "7,5B"], "is not a count"),
        (["--params", "7B", "--gpus", "0"], "is not a count"),
        (["--params", "7B", "--gpu-memory", "40G"], "40GB (10**9) or 40GiB"),
        (["/no/such/folder"], "cannot read the model '/no/such/folder'"),
        ([], "one of the arguments model --params is required"),
    ],
)
def test_bad_arguments(capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        main(["plan", *arguments])
    assert message in capsys.readouterr().err
