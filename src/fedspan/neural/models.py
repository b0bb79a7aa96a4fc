"""The networks of the FedRep paper. In each, the last linear layer is called `head`."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn import functional

from fedspan.core.errors import SettingError


class CNN(nn.Module):
    """Two 5×5 convolutions with max-pooling, and three dense layers. For CIFAR, by default."""

    def __init__(
        self,
        classes: int = 10,
        shape: Sequence[int] = (3, 32, 32),
        channels: Sequence[int] = (6, 16),
        hidden: Sequence[int] = (120, 100),
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        if len(shape) != 3 or min(shape[1:]) < 16:
            raise SettingError(
                f"the CNN takes (channels, height, width) of at least 16×16, not {tuple(shape)}"
            )
        if len(channels) != 2 or len(hidden) != 2:
            raise SettingError("the CNN takes two widths as channels, and two as hidden")
        (first, second), height, width = channels, (shape[1] - 12) // 4, (shape[2] - 12) // 4
        self.conv1 = nn.Conv2d(shape[0], first, 5)
        self.conv2 = nn.Conv2d(first, second, 5)
        self.fc1 = nn.Linear(second * height * width, hidden[0])
        self.fc2 = nn.Linear(hidden[0], hidden[1])
        self.dropout = nn.Dropout(dropout) if dropout else nn.Identity()
        self.head = nn.Linear(hidden[1], classes)

    def forward(self, x: Tensor) -> Tensor:
        x = functional.max_pool2d(self.conv1(x).relu(), 2)
        x = functional.max_pool2d(self.conv2(x).relu(), 2)
        x = self.fc2(self.fc1(x.flatten(1)).relu()).relu()
        return self.head(self.dropout(x))  # type: ignore[no-any-return]


class MLP(nn.Module):
    """Dense layers `hidden.0`, `hidden.1`, ... with ReLU. For FEMNIST, by default."""

    def __init__(
        self, classes: int = 10, inputs: int = 784, hidden: Sequence[int] = (256, 64)
    ) -> None:
        super().__init__()
        widths = [inputs, *hidden]
        self.hidden = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(widths))
        self.head = nn.Linear(widths[-1], classes)

    def forward(self, x: Tensor) -> Tensor:
        x = x.flatten(1)
        for layer in self.hidden:
            x = layer(x).relu()
        return self.head(x)  # type: ignore[no-any-return]


class LSTM(nn.Module):
    """Word vectors, an LSTM, and a dense decoder. For Sent140.

    Token 0 is padding, at either end of a row. Given `vectors`, one row a token, the embedding is
    frozen; otherwise one of `words` × `width` is trained.
    """

    def __init__(
        self,
        classes: int = 2,
        vectors: ArrayLike | None = None,
        words: int = 10_000,
        width: int = 50,
        hidden: int = 64,
        layers: int = 1,
    ) -> None:
        super().__init__()
        if vectors is None:
            self.embedding = nn.Embedding(words, width, padding_idx=0)
        else:
            table = torch.tensor(vectors, dtype=torch.float32)
            self.embedding = nn.Embedding.from_pretrained(table)  # type: ignore[no-untyped-call]
        self.lstm = nn.LSTM(self.embedding.embedding_dim, hidden, layers, batch_first=True)
        self.decoder = nn.Linear(hidden, hidden)
        self.head = nn.Linear(hidden, classes)

    def forward(self, tokens: Tensor) -> Tensor:
        states, _ = self.lstm(self.embedding(tokens))
        steps = torch.arange(tokens.shape[1], device=tokens.device)
        last_word = (steps * (tokens != 0)).amax(dim=1)
        state = states.take_along_dim(last_word[:, None, None], dim=1)[:, 0]
        return self.head(self.decoder(state).relu())  # type: ignore[no-any-return]
