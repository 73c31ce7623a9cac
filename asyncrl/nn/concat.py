import torch
from torch import Tensor, nn


class ConcatObsAndAction(nn.Module):
    """(observations, actions) to one flat vector for each row of the batch."""

    def forward(self, obs_and_action: tuple[Tensor, Tensor]) -> Tensor:
        return torch.cat([x.reshape(len(x), -1) for x in obs_and_action], dim=1)
