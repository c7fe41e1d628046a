"""Show what a trained SDAC believes: its action probabilities and its return distribution."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch as th

from sb3_extra.common.nets.grid_policy import to_batch
from sb3_extra.sdac.policies import SDACPolicy

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Distribution = tuple[np.ndarray, np.ndarray]


@th.no_grad()
def action_probabilities(policy: SDACPolicy, observation: Any) -> Distribution:
    obs, several = to_batch(policy, observation)
    probabilities = policy.logits(policy.actor_target, obs).softmax(-1).cpu().numpy()
    return policy.grid.values.copy(), probabilities if several else probabilities[0]


@th.no_grad()
def return_distribution(policy: SDACPolicy, observation: Any, action: Any) -> Distribution:
    """The mean of the two critics' distributions."""
    obs, several = to_batch(policy, observation)
    bins = policy.choose_bins(obs, deterministic=True)
    if action is not None:
        if np.size(action) not in (bins.numel(), bins.shape[1]):
            raise ValueError(
                f"`action` has shape {np.shape(action)}. Give one of shape {policy.grid.shape}, or one for each observation."
            )
        bins = th.as_tensor(policy.grid.nearest(action), device=bins.device).expand_as(bins)
    logits = policy.critic(policy.critic.features_extractor(policy.preprocess(obs)), policy.embedding.of_bins(bins))
    probabilities = logits.softmax(-1).mean(0).cpu().numpy()
    return policy.support.atoms.cpu().numpy(), probabilities if several else probabilities[0]


def plot(returns: Distribution, actions: Distribution) -> "Figure":
    """A figure that belongs to no window, so it works without a display."""
    from matplotlib.figure import Figure

    if returns[1].ndim > 1 and len(returns[1]) > 1:
        raise ValueError(f"The plot shows one observation, and this is a batch of {len(returns[1])}. Pass one of them.")
    atoms, pmf, values = returns[0], returns[1].ravel(), actions[0].astype(float)
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.bar(atoms, pmf, width=atoms[1] - atoms[0])
    left.axvline(atoms @ pmf, color="black", linestyle="--", label=f"mean {atoms @ pmf:.4g}")
    left.set(title="Return of the best action", xlabel="discounted return", ylabel="probability")
    left.legend()
    for dimension, (row, probabilities) in enumerate(zip(values, actions[1].reshape(values.shape), strict=True)):
        n_bins = len(np.unique(row))
        right.plot(row[:n_bins], probabilities[:n_bins], marker=".", label=f"dimension {dimension}")
    right.set(title="Policy", xlabel="action", ylabel="probability", ylim=(0, None))
    if 1 < len(values) <= 10:
        right.legend()
    return figure
