from torch import Tensor, nn
from torch.distributions import Categorical


class SoftmaxCategoricalHead(nn.Module):
    """Logits [B, actions] to a `Categorical` distribution."""

    def forward(self, logits: Tensor) -> Categorical:
        # Validation is slow, and agents check for non-finite values once per update.
        return Categorical(logits=logits, validate_args=False)
