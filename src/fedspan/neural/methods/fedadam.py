"""FedAdam: Reddi and others 2021, Algorithm 2."""

from dataclasses import dataclass

from fedspan.core.checks import check_number
from fedspan.neural.methods.fedavg import FedAvg
from fedspan.neural.weights import Weights


@dataclass(frozen=True)
class FedAdam(FedAvg):
    """FedAvg whose mean change Δ is a step of Adam at the coordinator. With γ the `server_lr`,

        m ← β₁m + (1 − β₁)Δ,    v ← β₂v + (1 − β₂)Δ²,    w ← w + γm/(√v + τ).

    m and v start at zero, and never travel.
    """

    server_lr: float = 0.01
    beta1: float = 0.9
    beta2: float = 0.99
    tau: float = 0.001

    coordinator_state = ("m", "v")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("server_lr", "tau"):
            check_number(name, getattr(self, name), above=0)
        for name in ("beta1", "beta2"):
            check_number(name, getattr(self, name), minimum=0, below=1)

    def aggregate(self, before: Weights, mean: Weights, sampled: float) -> Weights:
        m, v = before.state("m"), before.state("v")
        change = mean.only(m).plus(-1, before.only(m))
        m = m.toward(change, 1 - self.beta1)
        v = v.toward(Weights({name: delta**2 for name, delta in change.items()}), 1 - self.beta2)
        w = {n: before[n] + self.server_lr * m[n] / (v[n].sqrt() + self.tau) for n in m}
        return mean | w | m.as_state("m") | v.as_state("v")
