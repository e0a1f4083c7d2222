"""The training scripts of diffusers and of kohya. scripts/check_front_ends.py runs this."""

import json
import os
import shlex
from pathlib import Path

import pytest
import torch

from front_ends import STEPS, execute, hostadam_run

pytestmark = pytest.mark.frameworks

CHECKOUT, KOHYA = os.environ.get("DIFFUSERS_CHECKOUT"), os.environ.get("KOHYA_COMMAND")
LAUNCH = ["accelerate", "launch", "--num_processes=1", Path(__file__).with_name("observe.py")]
COMMON = [f"--max_train_steps={STEPS}", "--train_batch_size=1", "--seed=0"]


def write_pipeline_and_images(folder):
    """Writes a random Stable Diffusion to `model`, and captioned noise to `images`."""
    import diffusers
    from PIL import Image
    from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

    torch.manual_seed(0)
    (folder / "vocab.json").write_text('{"<|startoftext|>": 0, "<|endoftext|>": 1, "a</w>": 2}')
    (folder / "merges.txt").write_text("#version: 0.2\n")
    files = (str(folder / name) for name in ("vocab.json", "merges.txt"))
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    text = CLIPTextConfig(
        vocab_size=3, num_hidden_layers=1, bos_token_id=0, eos_token_id=1, **sizes
    )
    diffusers.StableDiffusionPipeline(
        vae=diffusers.AutoencoderKL(block_out_channels=(32,)),
        text_encoder=CLIPTextModel(text),
        tokenizer=CLIPTokenizer(*files, model_max_length=8),
        unet=diffusers.UNet2DConditionModel(
            block_out_channels=(32, 64),
            down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
            up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
            cross_attention_dim=32,
        ),
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    ).save_pretrained(folder / "model")

    (folder / "images").mkdir()
    rows = [{"file_name": f"{number}.png", "text": "a"} for number in range(STEPS)]
    for row in rows:
        pixels = torch.randint(256, (16, 16, 3), dtype=torch.uint8).numpy()
        Image.fromarray(pixels).save(folder / "images" / row["file_name"])
    (folder / "images/metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))


def check(folder, script, flags):
    """Returns the figures. A diffusion loss mostly shows the noise of each step, so what has been
    learned is measured against a run whose learning rate is next to nothing."""

    def run(name, rate, prefix=()):
        options = [*COMMON, f"--learning_rate={rate}", f"--output_dir={name}"]
        execute(folder, [*prefix, *LAUNCH, f"{name}.json", *script, *options])
        return json.loads((folder / f"{name}.json").read_text())

    def distance(one):
        return max(abs(a - b) for a, b in zip(one["losses"], stock["losses"], strict=True))

    stock, still = run("stock", 1e-3), run("still", 1e-12)
    ours = run("ours", 1e-3, hostadam_run(*flags))
    assert ours["updated"] > 0 == stock["updated"]
    assert distance(ours) < 0.1 * distance(still)
    return (
        f"peak GPU memory {ours['peak_bytes'] >> 20} MiB, stock {stock['peak_bytes'] >> 20}; "
        f"losses within {distance(ours):.1e}"
    )


@pytest.mark.skipif(not CHECKOUT, reason="needs scripts/check_front_ends.py --diffusers-checkout")
def test_diffusers(tmp_path, capsys, flags):
    write_pipeline_and_images(tmp_path)
    script = [f"{CHECKOUT}/examples/text_to_image/train_text_to_image.py", "--resolution=16"]
    script += ["--pretrained_model_name_or_path=model", "--train_data_dir=images"]
    with capsys.disabled():
        print(f"\ntrain_text_to_image.py: {check(tmp_path, script, flags)}")


@pytest.mark.skipif(not KOHYA, reason="needs scripts/check_front_ends.py --kohya-command")
@pytest.mark.parametrize("swapped", [0, 1])
def test_kohya(tmp_path, capsys, flags, swapped):
    script = [*shlex.split(KOHYA), "--optimizer_type=AdamW", f"--blocks_to_swap={swapped}"]
    script += ["--full_bf16", "--mixed_precision=bf16", "--gradient_checkpointing"]
    with capsys.disabled():
        print(f"\nkohya, --blocks_to_swap {swapped}: {check(tmp_path, script, flags)}")
