"""fp16 loss scaling."""

from dataclasses import dataclass

FIRST_SCALE = 2.0**16
LEAST_SCALE = 2.0**-4
UPDATES_BEFORE_GROWING = 500


@dataclass
class LossScale:
    """Keeps small gradients from vanishing in fp16. A step that overflows is run again, not skipped."""

    scale: float = FIRST_SCALE
    clean_updates: int = 0

    def lower(self) -> bool:
        """False once the scale is so low that it cannot be the cause."""
        self.scale /= 4
        self.clean_updates = 0
        return self.scale >= LEAST_SCALE

    def succeeded(self) -> None:
        self.clean_updates += 1
        if self.clean_updates == UPDATES_BEFORE_GROWING:
            self.scale *= 2
            self.clean_updates = 0
