"""A language model of torch.nn layers alone. A stored pickle names this module and its class."""

from torch import nn


class PlainModel(nn.Module):
    def __init__(self, width=16, std=0.02, affine=True):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(12, width), nn.Embedding(6, width)
        self.norm, self.final = (nn.LayerNorm(width, elementwise_affine=affine) for _ in range(2))
        self.branch = nn.Sequential(nn.Linear(width, 2), nn.GELU(), nn.Linear(2, width))
        self.head = nn.Linear(width, 12, bias=False)
        self.head.weight = self.tokens.weight
        self.initialise(std)

    def initialise(self, std):
        for layer in self.branch[::2]:
            layer.reset_parameters()
        for table in self.tokens, self.positions:
            nn.init.normal_(table.weight, std=std)

    def forward(self, input_ids):
        places = input_ids.new_ones(input_ids.shape[1]).cumsum(0) - 1
        x = self.tokens(input_ids) + self.positions(places)
        return self.head(self.final(x + self.branch(self.norm(x))))
