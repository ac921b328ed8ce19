"""The trainer's extension points."""

from typing import TYPE_CHECKING

from torch import Tensor

from kerbsight.models.registry import StateDict

if TYPE_CHECKING:
    from kerbsight.training.trainer import Trainer


class Hook:
    """Work that accompanies the training loop. Hooks run in the order of `Trainer.hooks`."""

    def before_fit(self, trainer: Trainer) -> None:
        """Run at the start of each `Trainer.fit` call, after any checkpoint has been loaded."""

    def after_optimizer_step(self, trainer: Trainer) -> None:
        """Run before the next batch is sampled. A GPU may still be executing the step."""

    def after_step(self, trainer: Trainer) -> None:
        """Run once `trainer.progress` and `trainer.losses` describe the step."""

    def state_dict(self) -> dict[str, Tensor]:
        """Return this hook's entries of a checkpoint, under their full keys."""
        return {}

    def load_state_dict(self, state: StateDict) -> None:
        """Restore this hook from a whole checkpoint."""
