"""The reasons for which a job runs out of GPU memory, each with its remedy."""

import math
import sys
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import nn

from hostadam._advice.sizes import size
from hostadam._advice.wreck import Stage, Wreck, nbytes
from hostadam._config import Config
from hostadam._optim import attach
from hostadam._torch import shards, traces

# A cause is named if it takes this share of the room, and a message names no more than these.
_LEAST_SHARE, _MOST_CAUSES = 0.1, 3
# Weights above this share of the card leave too little for any micro-batch.
_MOST_WEIGHTS_SHARE = 0.95
# Beside the fp32 logits, a loss holds their log-softmax and a gradient or a 16-bit copy.
_COPIES_OF_THE_LOGITS = 3
# torch's message has the size of a block, which is a multiple of this.
_BLOCK_BYTES = 2 << 20


class Cause(NamedTuple):
    """One cause, with the bytes that are at stake and the sentences for the user."""

    nbytes: int
    text: str


def _fp32_bytes(wreck: Wreck) -> int:
    return nbytes(param for param in wreck.params if param.dtype == torch.float32)


def _weights_that_cannot_fit(wreck: Wreck) -> Cause | None:
    card, least = wreck.card, wreck.weight_bytes - _fp32_bytes(wreck) // 2
    if least <= _MOST_WEIGHTS_SHARE * card.allowed:
        return None
    in_bf16 = f" ({size(least)} in bf16)" if size(least) != size(wreck.weight_bytes) else ""
    return Cause(
        wreck.weight_bytes,
        f"The weights alone take {size(wreck.weight_bytes)}{in_bf16}, and hostadam leaves weights "
        f"on the GPU, so no setting fits them into {size(card.allowed)}. Shard them over more GPUs "
        "with FSDP2 or ZeRO-3, quantize them and train adapters (QLoRA), or take a smaller model.",
    )


def _fp32_weights(wreck: Wreck) -> Iterator[Cause]:
    fp32 = _fp32_bytes(wreck)
    yield Cause(
        fp32 // 2,
        f"{size(fp32)} of the weights are fp32. hostadam keeps fp32 precision in RAM by itself, so "
        f"load them in bf16, which halves them and their gradients: "
        f"{wreck.front_end.bf16_weights}.",
    )


def _gradients_at_stake(wreck: Wreck) -> int:
    """A backward that has failed was on its way to all of them."""
    whole = nbytes(wreck.trained) if wreck.stage is Stage.BACKWARD else 0
    return max(wreck.gradient_bytes, whole)


def _is_compiled_whole(wreck: Wreck) -> bool:
    compiled = filter(traces.is_compiled, wreck.modules)
    trained = (nbytes(p for p in module.parameters() if p.requires_grad) for module in compiled)
    return 2 * max(trained, default=0) > nbytes(wreck.trained)


def _gradients_that_cannot_leave(wreck: Wreck) -> Iterator[Cause]:
    held = _gradients_at_stake(wreck)
    begin = f"The gradients need {size(held)}, and"
    configs = [attach.config_of(one) for one in wreck.ours if not attach.is_driven(one)]
    if wreck.ddp:
        remedy = "Use FSDP2, or ZeRO-2 with `offload_optimizer`."
        if torch.distributed.is_initialized() and torch.distributed.get_world_size() == 1:
            remedy = "One GPU needs no DDP, so start the job without a distributed launcher."
        yield Cause(held, f"{begin} DDP keeps them on the GPU to reduce them. {remedy}")
    elif any(map(shards.is_fsdp1, wreck.trained)):
        yield Cause(held, f"{begin} under FSDP1 they cannot leave the GPU. Use FSDP2.")
    elif not all(config.may_offload_gradients for config in configs):
        yield Cause(
            held,
            f"{begin} `offload_gradients=False` keeps them on the GPU. Remove that option, and "
            "those that do not fit will go to RAM.",
        )
    if wreck.stage is Stage.BACKWARD and _is_compiled_whole(wreck):
        yield Cause(
            nbytes(wreck.trained),
            f"torch.compile of a whole model returns all {size(nbytes(wreck.trained))} of "
            "gradients at once, so none can leave the GPU in time. Compile each block instead, as "
            "in `for block in model.layers: block.compile()`.",
        )


def _options_that_take_memory(wreck: Wreck) -> Iterator[Cause]:
    for optimizer in wreck.ours:
        config = attach.config_of(optimizer)
        if config.gpu_state_bytes:
            state = wreck.state_of(optimizer)
            # A first step that fails has given back the state that it had allocated.
            if wreck.stage is Stage.STEP and isinstance(config.gpu_state_bytes, int):
                state = max(state, config.gpu_state_bytes)
            yield Cause(
                state,
                f"`gpu_state_bytes` gives {size(state)} of the GPU to optimizer state. Lower that "
                "option, or remove it.",
            )
        usual = Config().bytes_in_flight
        is_raised = config.may_offload_gradients and config.bytes_in_flight > usual
        if is_raised and wreck.stage is Stage.BACKWARD:
            waiting = min(config.bytes_in_flight, nbytes(wreck.trained))
            yield Cause(
                waiting,
                f"`bytes_in_flight` lets {size(waiting)} of gradients wait on the GPU for their "
                f"copy to RAM. Lower that option, whose default is {size(usual)}.",
            )


def _state_that_is_not_ours(wreck: Wreck) -> Iterator[Cause]:
    for optimizer in wreck.others:
        params = wreck.params_of(optimizer)
        gradients = nbytes(params) if wreck.stage is Stage.BACKWARD else wreck.gradients_of(params)
        held = wreck.state_of(optimizer) + gradients
        yield Cause(
            held,
            f"The optimizer {type(optimizer).__name__} is not hostadam's, so its state and its "
            f"gradients stay on the GPU, where they need at least {size(held)}. Use an Adam or "
            "AdamW under `hostadam run`. If one was left alone, an earlier line says why.",
        )
    if "deepspeed" in sys.modules:
        yield Cause(
            wreck.master_bytes,
            f"DeepSpeed keeps {size(wreck.master_bytes)} of fp32 weights on the GPU. Add "
            "`offload_optimizer` to its JSON.",
        )


def _logits(wreck: Wreck) -> Iterator[Cause]:
    """A fused loss never makes the logits, so they count only if they are in a frame, or if the
    allocation that failed has their size."""
    words = {m.num_embeddings for m in wreck.modules if isinstance(m, nn.Embedding)}
    words &= {m.out_features for m in wreck.modules if isinstance(m, nn.Linear)}
    if not (vocabulary := max(words, default=0)) or wreck.stage in (Stage.LOADING, Stage.STEP):
        return

    def were_requested(tokens: int) -> bool:
        sizes = (tokens * vocabulary * width for width in (2, 4))
        return any(
            math.isclose(n, wreck.card.requested, rel_tol=0.01, abs_tol=_BLOCK_BYTES) for n in sizes
        )

    tensors = list(wreck.tensors_in_frames())
    made = (t for t in tensors if t.is_floating_point() and t.shape[-1:] == (vocabulary,))
    batches = (t.numel() for t in tensors if not t.is_floating_point())
    tokens = max((logits.numel() // vocabulary for logits in made), default=0)
    tokens = tokens or max(filter(were_requested, batches), default=0)
    each, remedies = 4 * tokens * vocabulary, wreck.front_end
    yield Cause(
        _COPIES_OF_THE_LOGITS * each,
        f"The logits of {tokens:,} tokens over a vocabulary of {vocabulary:,} take {size(each)} in "
        f"fp32, and the loss holds several copies. Either {remedies.smaller_logits}, or "
        f"{remedies.smaller_batch}.",
    )


def _activations(wreck: Wreck, explained: int) -> Cause:
    """They are whatever is left, apart from the `explained` bytes of other causes."""
    held, remedies = max(wreck.other_bytes + wreck.card.requested - explained, 0), wreck.front_end
    if wreck.stage in (Stage.LOADING, Stage.STEP) or not wreck.trained:
        return Cause(
            held,
            f"Tensors other than weights, gradients and optimizer state need {size(held)}. Free "
            "those that the job does not need, or make them smaller.",
        )
    begin = f"Activations and other tensors need at least {size(held)}"
    if not any(module.training for module in wreck.modules) and not wreck.ours:
        return Cause(held, f"{begin}. To shrink them, {remedies.smaller_batch}.")
    is_on = any(vars(module).get("gradient_checkpointing") for module in wreck.modules)
    if is_on or traces.has_checkpointed_activations():
        return Cause(
            held, f"{begin}, even with checkpointing. To shrink them, {remedies.smaller_batch}."
        )
    return Cause(
        held,
        f"{begin}, and gradient checkpointing is off. To turn it on, {remedies.checkpointing}. "
        f"Otherwise {remedies.smaller_batch}.",
    )


def _memory_that_holds_no_tensor(wreck: Wreck) -> Iterator[Cause]:
    card = wreck.card
    if card.room < card.allowed:
        yield Cause(
            min(card.of_other_processes, card.allowed - card.room),
            f"Other processes hold about {size(card.of_other_processes)} of this GPU. `nvidia-smi` "
            "lists them. End them, or choose another GPU with CUDA_VISIBLE_DEVICES.",
        )
    if card.cached > card.requested:
        yield Cause(
            card.cached,
            f"torch has {size(card.cached)} free in pieces that are too small. Set "
            "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.",
        )


def find(wreck: Wreck) -> list[Cause]:
    """Returns the causes that matter, the largest first. There is always one."""
    if hopeless := _weights_that_cannot_fit(wreck):
        return [hopeless]
    logits, gradients = list(_logits(wreck)), list(_gradients_that_cannot_leave(wreck))
    explained = sum(cause.nbytes for cause in logits)
    # A compiled backward's gradients had not reached `.grad` when it failed.
    if wreck.stage is Stage.BACKWARD and _is_compiled_whole(wreck):
        explained += nbytes(wreck.trained)
    found = [
        *_fp32_weights(wreck),
        *gradients,
        *_options_that_take_memory(wreck),
        *_state_that_is_not_ours(wreck),
        *logits,
        *_memory_that_holds_no_tensor(wreck),
    ]
    # What a loader asks for is room for the weights, unless those would have fitted.
    if wreck.stage is Stage.LOADING and wreck.weight_bytes > wreck.resident_weight_bytes:
        explained += wreck.card.requested
    found.append(_activations(wreck, explained))
    found.sort(key=lambda cause: -cause.nbytes)
    large = [cause for cause in found if cause.nbytes >= max(_LEAST_SHARE * wreck.card.room, 1)]
    return large[:_MOST_CAUSES] or [
        Cause(
            wreck.weight_bytes,
            f"The weights take {size(wreck.weight_bytes)}, which leaves too little for the rest. "
            f"Shard them over more GPUs, or {wreck.front_end.smaller_batch}.",
        )
    ]
