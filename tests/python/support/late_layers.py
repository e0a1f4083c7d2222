"""Shows whether a forward waits for the update layer by layer, or for all of it at once."""

import torch
from torch import nn

from hostadam._torch import shards

WIDTH = 512


class Layers(nn.Sequential):
    def __init__(self):
        super().__init__(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(8)))

    def forward(self, inputs):
        return {"loss": super().forward(inputs).square().mean()}


class Watch:
    """Slows the copies, and looks at the last weight as the first layer and the last one run."""

    def __init__(self, layers, simulator):
        self._seen, last = [], layers[-1].weight
        for layer in (layers[0], layers[-1]):
            layer.register_forward_hook(
                lambda *_: self._seen.append(simulator.peek(shards.local(last)))
            )
        simulator.configure(copy_us=20_000)

    def assert_a_forward_ran_beside_the_update(self):
        pairs = zip(self._seen[::2], self._seen[1::2], strict=True)
        assert not all(torch.equal(*pair) for pair in pairs)
