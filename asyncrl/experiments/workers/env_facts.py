"""What a worker finds out about its env, and the agent's saves must record."""

import logging
from collections.abc import Callable
from typing import Any

from asyncrl import masks, normalized
from asyncrl.errors import MisfitError
from asyncrl.experiments.shared import messages
from asyncrl.nn import RunningNormalization
from asyncrl.observations import describe_left_out

_logger = logging.getLogger(__name__)


class EnvFacts:
    """Each fact goes into the metadata of this worker's agent, and of the supervisor's."""

    def __init__(self, agent: Any, is_new_run: bool, send: Callable[[Any], None]) -> None:
        self._agent, self._is_new_run, self._send = agent, is_new_run, send

    def note_wrappers(self, env: Any) -> None:
        """A run that is resumed goes on as it began."""
        if not (self._is_new_run and normalized.gathers_statistics(env)):
            return
        model = getattr(self._agent, "model", None)
        layers = model.modules() if model is not None else ()
        if not any(isinstance(x, RunningNormalization) for x in layers):
            raise MisfitError(
                "The env's NormalizeObservation has statistics of its own in each copy, which "
                "would not be saved with the weights. Let the model keep them: build the agent "
                "with normalize=True, or begin your model with asyncrl.nn.RunningNormalization."
            )
        self._note(normalized.KEY)

    def note_start(self, player: Any, env: Any, is_first_worker: bool) -> None:
        self.note_masks(player)
        whole = getattr(env, "observation_space", None)
        if is_first_worker and (text := describe_left_out(whole, player.observation_space)):
            _logger.warning("%s", text)

    def note_masks(self, player: Any) -> None:
        if player.has_masked:
            self._note(masks.TRAINED_WITH)

    def _note(self, key: str) -> None:
        if not self._agent.metadata.get(key):
            self._agent.metadata[key] = True
            self._send(messages.Noted({key: True}))
