"""Samples of an agent's training statistics, such as its loss, for progress.csv."""


class Statistics:
    """Only an update that finds `is_wanted` set is measured, so measuring costs little."""

    def __init__(self) -> None:
        self.is_wanted = False
        self._sums: dict[str, tuple[float, float]] = {}  # With their weights.

    def add(self, /, **values: float) -> None:
        self.is_wanted = False
        for name, value in values.items():
            self.note(name, value)

    def note(self, name: str, value: float, weight: float = 1) -> None:
        """For a value that is free to measure."""
        if weight:
            total, weights = self._sums.get(name, (0.0, 0.0))
            self._sums[name] = total + weight * value, weights + weight

    def take_means(self) -> dict[str, float]:
        """Of the samples since the last call."""
        sums, self._sums = self._sums, {}
        return {name: float(total / weights) for name, (total, weights) in sums.items()}
