"""Random sequences of everything that a training job does, against torch on fp32 copies."""

import copy
import io
import os

import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

import hostadam
from hostadam._optim import attach
from overlapped import GRADIENT_USES
from twins import DTYPES, assert_follows, precise

SEEDS = st.integers(0, 1000)


def eighths(shape, seed):
    """Sums of a few of these are exact in every dtype."""
    return torch.randint(-8, 9, shape, generator=torch.Generator().manual_seed(seed)) / 8


class Job(RuleBasedStateMachine):
    @initialize(dtype=st.sampled_from(DTYPES), limit=st.sampled_from([None, 2.0]), on=st.booleans())
    def start(self, dtype, limit, on):
        self.params, self.copies, self.checkpoint = torch.nn.ParameterList(), [], None
        self.ours = hostadam.AdamW([{"params": []}], max_grad_norm=limit)
        self.theirs = torch.optim.AdamW([{"params": []}], foreach=False)
        self.add_group(dtype, 70, False)
        self.switch_overlap(on, True)
        self.backwards, self.kept = 0, [torch.ones(())] * 2

    @rule(dtype=st.sampled_from(DTYPES), size=st.integers(1, 40_000), amsgrad=st.booleans())
    def add_group(self, dtype, size, amsgrad):
        self.params.append(torch.nn.Parameter(eighths((size,), size).to(dtype)))
        self.copies.append(eighths((size,), size).requires_grad_())
        for optimizer, param in ((self.ours, self.params[-1]), (self.theirs, self.copies[-1])):
            optimizer.add_param_group({"params": [param], "amsgrad": amsgrad})

    @precondition(lambda self: self.backwards < 20)
    @rule(seed=SEEDS)
    def accumulate(self, seed):
        self.backwards += 1
        for params in (self.params, self.copies):
            used = [p for i, p in enumerate(params) if i == 0 or (seed + i) % 3]
            sum((p * eighths(p.shape, seed)).sum() for p in used).backward()

    @rule(seed=st.none() | SEEDS, clears=st.booleans())
    def step(self, seed, clears):
        if seed is not None and self.backwards < 20:
            self.accumulate(seed)
        self.ours.step()
        used = [p for p in self.copies if p.grad is not None]
        grads = [p.grad for p in used]
        if self.ours.max_grad_norm:
            norm = sum(g.double().square().sum().item() for g in grads) ** 0.5
            for param in used:
                param.grad = param.grad * min(self.ours.max_grad_norm / (norm + 1e-6), 1.0)
        self.theirs.step()
        for param, grad in zip(used, grads, strict=True):
            param.grad = grad
        if clears:
            self.clear(True)

    @precondition(lambda self: self.backwards < 20)
    @rule(name=st.sampled_from(list(GRADIENT_USES)), seed=SEEDS)
    def use_a_gradient(self, name, seed):
        param, twin = self.params[seed % len(self.copies)], self.copies[seed % len(self.copies)]
        if twin.grad is None or len(twin) < 2 or (name == "numpy" and param.dtype != twin.dtype):
            return
        # Every use may halve the values, so few fit before a 16-bit gradient would round.
        self.backwards += 7
        results = [GRADIENT_USES[name](p) for p in (param, twin)]
        if name.startswith("keeping"):
            self.kept = results
        assert torch.equal(param.grad.float(), twin.grad)
        torch.testing.assert_close(
            param.grad.norm(dtype=torch.float32), twin.grad.norm(), rtol=1e-4, atol=0
        )

    @rule(to_none=st.booleans())
    def clear(self, to_none):
        self.backwards = 0
        self.params.zero_grad(to_none)
        self.theirs.zero_grad(to_none)

    @rule(seed=SEEDS)
    def edit_weights(self, seed):
        param, twin = self.params[seed % len(self.copies)], self.copies[seed % len(self.copies)]
        param.data.copy_(eighths(param.shape, seed) + 3 + 2 * (param.data.abs().max() < 5) * 2)
        # A remainder still counts beside the new weight, and a master no longer does.
        state = self.ours.state.get(param, {})
        twin.data.copy_(precise(param, {k: v for k, v in state.items() if k != "master"}))
        if "master" in state:
            state["master"].copy_(param.detach())

    @rule(
        change=st.fixed_dictionaries(
            {"lr": st.sampled_from([0.0, 1e-3, 0.05])},
            optional={
                "betas": st.sampled_from([(0.0, 0.5), (0.9, 0.999)]),
                "weight_decay": st.sampled_from([0.0, 0.3]),
                "maximize": st.booleans(),
            },
        )
    )
    def change_hyperparameters(self, change):
        for optimizer in (self.ours, self.theirs):
            optimizer.param_groups[-1].update(change)

    @rule()
    def save(self):
        torch.save([self.params.state_dict(), self.ours.state_dict()], file := io.BytesIO())
        reference = copy.deepcopy(([p.detach() for p in self.copies], self.theirs.state_dict()))
        self.checkpoint = file.getvalue(), *reference

    @precondition(lambda self: self.checkpoint and len(self.checkpoint[1]) == len(self.copies))
    @rule()
    def load(self):
        file, copies, reference = self.checkpoint
        weights, state = torch.load(io.BytesIO(file))
        self.ours.load_state_dict(state)
        self.params.load_state_dict(weights)
        self.theirs.load_state_dict(copy.deepcopy(reference))
        torch._foreach_copy_([p.detach() for p in self.copies], copies)

    @rule()
    def fork(self):
        if (child := os.fork()) == 0:
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0

    @rule(on=st.booleans(), offloads=st.booleans())
    def switch_overlap(self, on, offloads):
        attach.configure(self.ours, {"overlap": on, "offload_gradients": offloads})

    @rule()
    def compare(self):
        assert torch.equal(self.kept[0].float(), self.kept[1])
        for param, twin in zip(self.params, self.copies, strict=True):
            if self.theirs.state.get(twin):
                assert_follows(param, self.ours.state[param], twin, self.theirs.state[twin])
            else:
                assert torch.equal(param.float(), twin)

    def teardown(self):
        if hasattr(self, "ours"):
            self.compare()
            self.ours.overlap(None)


TestJob = Job.TestCase
TestJob.settings = settings(max_examples=60, stateful_step_count=40)
