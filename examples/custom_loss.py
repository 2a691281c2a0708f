"""Three losses for `objective.loss`. Each gets the per-token log-probabilities of one answer, or of one pair."""

from torch import Tensor


def dft(log_probs: Tensor) -> Tensor:
    """For SFT. Dynamic fine-tuning (Wu et al., 2025) weighs each token's loss by its probability."""
    return -log_probs.detach().exp() * log_probs


def apo(chosen: Tensor, rejected: Tensor, reference_chosen: Tensor, reference_rejected: Tensor, beta: float) -> Tensor:
    """For DPO. APO-zero (D'Oosterlinck et al., 2024) raises the chosen answer and lowers the other, each on its own."""
    chosen_ratio, rejected_ratio = (chosen - reference_chosen).sum(), (rejected - reference_rejected).sum()
    return 1 - (beta * chosen_ratio).sigmoid() + (beta * rejected_ratio).sigmoid()


def reinforce(log_probs: Tensor, advantages: Tensor) -> Tensor:
    """For GRPO or PPO. REINFORCE (Williams, 1992) is the policy gradient with no ratio and no clip."""
    return -advantages * log_probs
