"""Dense layers with learned noise on their weights (Fortunato et al. 2018)."""

from torch import Tensor, nn

from asyncrl.checks import real_number


class FactorizedNoisyLinear(nn.Module):
    """Weights mu + sigma * f(output noise) f(input noise)^T, with f(x) = sign(x) sqrt|x|.

    Each call draws new noise, in evaluation too.

    Args:
        mu_link: Becomes the mean. Its weights are drawn again, within +-1 / sqrt(inputs).
        sigma_scale: sigma starts at this over sqrt(inputs).
    """

    def __init__(self, mu_link: nn.Linear, sigma_scale: float = 0.4) -> None:
        super().__init__()
        bound, has_bias = mu_link.in_features**-0.5, mu_link.bias is not None
        self.mu = mu_link
        self.sigma = nn.Linear(mu_link.in_features, mu_link.out_features, has_bias)
        self.sigma.to(mu_link.weight)
        for mean, deviation in zip(self.mu.parameters(), self.sigma.parameters(), strict=True):
            nn.init.uniform_(mean, -bound, bound)
            nn.init.constant_(deviation, real_number("sigma_scale", sigma_scale) * bound)

    def forward(self, x: Tensor) -> Tensor:
        before, after = self._draw().split([self.mu.in_features, self.mu.out_features])
        # The noise has rank 1, so it can scale the inputs and outputs instead of every weight.
        return self.mu(x) + self.sigma(x * before) * after

    def _draw(self) -> Tensor:
        normal = self.sigma.weight.new_empty(self.mu.in_features + self.mu.out_features).normal_()
        return normal.abs().sqrt_().copysign_(normal)


def to_factorized_noisy(module: nn.Module, sigma_scale: float = 0.4) -> None:
    """Replace each `nn.Linear` inside `module`. Build the optimizer afterwards."""
    if isinstance(module, nn.Linear):
        raise ValueError("A lone Linear cannot be replaced in place; put it in nn.Sequential.")
    for name, child in module.named_children():
        if isinstance(child, nn.Linear):
            setattr(module, name, FactorizedNoisyLinear(child, sigma_scale))
        elif not isinstance(child, FactorizedNoisyLinear):
            to_factorized_noisy(child, sigma_scale)
