"""One model stepped with overlap, and a copy of it stepped plainly."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import hostadam
from twins import assert_same_bits, snapshot

# With these, every gradient leaves its device, and sums are those of `Pair.plain_backward`.
ON_THE_HOST = {"offload_gradients": True, "accumulation_dtype": "float32"}


def offloading(is_on=True):
    """Returns the options of an optimizer that overlaps with all its gradients on the host."""
    return {"overlap": True, **ON_THE_HOST} if is_on else {}


class Awkward(nn.Module):
    """It reads weights outside their modules, ties two, and skips a layer on some steps."""

    def __init__(self, reentrant=None):
        super().__init__()
        self.reentrant = reentrant
        self.embed = nn.Embedding(50, 16)
        self.attention = nn.MultiheadAttention(16, 2, batch_first=True)
        self.shared = nn.Linear(16, 16)
        self.sometimes = nn.Linear(16, 16)
        self.gain = nn.Parameter(torch.ones(()))

    def block(self, x):
        if self.reentrant is None:
            return self.shared(x).tanh()
        return checkpoint(lambda y: self.shared(y).tanh(), x, use_reentrant=self.reentrant)

    def forward(self, seed):
        tokens = torch.randperm(50, generator=torch.Generator().manual_seed(seed))[:12]
        tokens = tokens.view(2, 6).to(self.gain.device)
        x = self.embed(tokens)
        x = self.block(self.block(x + self.attention(x, x, x)[0]))
        if seed % 3 == 0:
            x = self.sometimes(x)
        logits = F.linear(x * self.gain, self.embed.weight)
        return F.cross_entropy(logits.flatten(0, 1).float(), tokens.flatten().flip(0))


class Pair:
    def __init__(self, move, dtype=torch.float32, model=None, overlap=(), **options):
        start = (model or Awkward()).to(dtype)
        self.model, self.plain_model = move(copy.deepcopy(start)), move(start)
        self.ours, self.plain = (
            hostadam.AdamW(m.parameters(), **{"lr": 0.01, **options})
            for m in (self.model, self.plain_model)
        )
        self.ours.overlap(self.model, **{**ON_THE_HOST, **dict(overlap)})

    def backward(self, *seeds):
        losses = []
        for seed in seeds:
            losses.append(self.model(seed))
            losses[-1].backward()
        return losses

    def plain_backward(self, *seeds):
        """Sums the gradients in fp32, as overlap does."""
        losses, sums, params = [], {}, list(self.plain_model.parameters())

        def add(param):
            grad, param.grad = param.grad, None
            if param not in sums:
                sums[param] = param.new_empty_strided(
                    param.shape, param.stride(), dtype=torch.float32
                )
                sums[param].zero_()
            sums[param] += grad

        for param in params:
            if param.grad is not None:
                add(param)
            param.grad_dtype = param.dtype
        hooks = [p.register_post_accumulate_grad_hook(add) for p in params if p.requires_grad]
        for seed in seeds:
            losses.append(self.plain_model(seed))
            losses[-1].backward()
        for hook in hooks:
            hook.remove()
        for param, total in sums.items():
            param.grad_dtype, param.grad = None, total
        return losses

    def train(self, batches, clear=lambda model, optimizer: optimizer.zero_grad()):
        """All of one run and then the other, so that nothing gives the background time."""
        results = []
        for backward, model, optimizer in (
            (self.plain_backward, self.plain_model, self.plain),
            (self.backward, self.model, self.ours),
        ):
            results.append([])
            for seeds in batches:
                results[-1] += backward(*seeds)
                optimizer.step()
                clear(model, optimizer)
        assert_same_bits(*results)

    def check(self):
        assert_same_bits(snapshot(self.ours), snapshot(self.plain))


def batches(steps, micro_batches=1):
    return [range(i * micro_batches, (i + 1) * micro_batches) for i in range(steps)]


def _through_numpy(param):
    if param.is_cpu and param.dtype == torch.float32:
        param.grad.numpy()[0] = 3


# Each takes a parameter whose gradient has at least two rows. Halves and quarters stay exact.
GRADIENT_USES = {
    "a histogram": lambda p: p.grad.float().histc(4),
    "a maximum": lambda p: p.grad.abs().max().item(),
    "other norms": lambda p: [p.grad.norm(1), *torch._foreach_norm([p.grad], torch.inf)],
    "a part's sum": lambda p: p.grad[1:].sum(),
    "a list": lambda p: p.grad.tolist(),
    "the host": lambda p: p.grad.cpu().clone(),
    "keeping it": lambda p: p.grad,
    "keeping a view": lambda p: p.grad.detach()[1],
    "scaling": lambda p: torch._foreach_div_([p.grad.data.view(-1)], torch.tensor(-2.0)),
    "scaling a part": lambda p: p.grad[::2].mul_(0.5).clone(),
    "scaling by a mask": lambda p: p.grad.mul_(p.grad > 0).clone(),
    "adding": lambda p: p.grad.add_(torch.ones_like(p), alpha=0.25).clone(),
    "adding itself": lambda p: torch._foreach_add_([p.grad], [p.grad], alpha=-0.5),
    "masking": lambda p: p.grad.__setitem__(p.grad < 0, 0),
    "a row": lambda p: p.grad.__setitem__(1, 1),
    "clipping by value": lambda p: nn.utils.clip_grad_value_([p], 0.5),
    "as an output": lambda p: torch.neg(torch.ones_like(p), out=p.grad).clone(),
    "its bits": lambda p: p.grad.view(torch.uint8).zero_().sum(),
    "assigning": lambda p: setattr(p, "grad", p.grad.flip(0)),
    "assigning data": lambda p: setattr(p.grad, "data", p.grad.data.flip(0)),
    "set_": lambda p: p.grad.set_(torch.ones_like(p)).sum(),
    "numpy": _through_numpy,
}
