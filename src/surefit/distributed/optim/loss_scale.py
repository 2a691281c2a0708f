"""Scales the loss in fp16, so that small gradients do not vanish."""

from dataclasses import dataclass

INITIAL_SCALE = 2.0**16
MIN_SCALE = 2.0**-4
GROWTH_INTERVAL = 500


@dataclass
class LossScale:
    """A step that overflows is run again, not skipped. Checkpoints store these fields by name."""

    scale: float = INITIAL_SCALE
    clean_updates: int = 0

    def lower(self) -> bool:
        """Lower the scale. Return False once it is so low that it cannot be the cause of the overflow."""
        self.scale /= 4
        self.clean_updates = 0
        return self.scale >= MIN_SCALE

    def succeeded(self) -> None:
        self.clean_updates += 1
        if self.clean_updates == GROWTH_INTERVAL:
            self.scale *= 2
            self.clean_updates = 0
