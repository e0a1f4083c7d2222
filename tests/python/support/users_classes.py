"""A user's optimizer class. The pickle in fixtures names this module and this class."""

import torch


class TunedAdamW(torch.optim.AdamW):
    def __init__(self, params):
        super().__init__(params, lr=0.02, betas=(0.8, 0.9))

    def describe(self):
        return f"lr {self.defaults['lr']}"
