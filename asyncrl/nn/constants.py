import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn


class HeadWithConstants(nn.Module):
    """A head whose `constants` are saved only if they differ from what a save without them means.

    So weights always load with the constants that they were trained with.
    """

    constants: Tensor

    def _set_constants(self, constants: ArrayLike, if_not_saved: ArrayLike) -> None:
        own, self._if_not_saved = (np.array(x, np.float32) for x in (constants, if_not_saved))
        is_saved = not np.array_equal(own, self._if_not_saved)
        self.register_buffer("constants", torch.from_numpy(own), persistent=is_saved)
        if is_saved:
            self.register_load_state_dict_pre_hook(_fill_in)


def _fill_in(head: HeadWithConstants, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    state.setdefault(f"{prefix}constants", torch.from_numpy(head._if_not_saved))
