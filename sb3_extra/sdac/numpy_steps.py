"""``losses`` in NumPy, for the commonest networks. B is the batch, K the atoms, n by m the bins."""

from typing import Any

import numpy as np
import torch as th

from sb3_extra.common.fast.numpy_backprop import Network, is_plain, project, row_dots, softmax
from sb3_extra.sdac.losses import CDF_CEILING, ActorStep, CriticStep
from sb3_extra.sdac.networks import Critics
from sb3_extra.sdac.policies import MultiInputPolicy, SDACPolicy


def _critics(critics: Critics, index: Any = ...) -> Network:
    return Network([critics.obs_in, critics.action_in, *critics.layers], 2, critics.layer_norm, index)


class NumpySteps:
    """``critic_step`` and ``actor_step``, which also set the gradients."""

    def __init__(self, policy: SDACPolicy) -> None:
        self.actor, self.actor_target = (Network(list(actor.layers)) for actor in (policy.actor, policy.actor_target))
        self.critics, self.critics_target = _critics(policy.critic), _critics(policy.critic_target)
        self.first_critic = _critics(policy.critic, 0)
        self.extract, self.support = policy.critic.features_extractor.forward, policy.support
        self.matrix = policy.embedding.matrices[0].numpy()

    @staticmethod
    def can_train(policy: SDACPolicy) -> bool:
        is_stock = type(policy) in (SDACPolicy, MultiInputPolicy)
        return is_stock and policy.grid.is_even and is_plain(policy.critic.features_extractor, policy.activation_fn)

    def _act(self, actor: Network, features: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The probabilities and their logarithms, (B * n, m), and the embedded action."""
        probabilities, logs = softmax(actor.forward(features).reshape(-1, len(self.matrix)))
        return probabilities, logs, (probabilities @ self.matrix).reshape(len(features), -1)

    def critic_step(
        self, obs: Any, bins: th.Tensor, next_obs: Any, rewards: th.Tensor, discounts: th.Tensor, weights: th.Tensor | None
    ) -> CriticStep:
        features = self.extract(next_obs).numpy()
        action, size = self._act(self.actor_target, features)[2], len(features)
        cdfs = softmax(self.critics_target.forward(features, action))[0].cumsum(-1)
        cdf = np.maximum(cdfs[0], cdfs[1])
        next_pmf = cdf.copy()
        next_pmf[:, 1:] -= cdf[:, :-1]
        target, clamped_mass = project(next_pmf, rewards.numpy(), discounts.numpy(), self.support.atoms.numpy())

        action = self.matrix.take(bins.numpy(), axis=0).reshape(size, -1)
        slopes, logs = softmax(self.critics.forward(self.extract(obs).numpy(), action))
        losses, shares = -row_dots(logs, target), 1 / size if weights is None else weights.numpy() / size
        slopes -= target
        slopes *= shares
        self.critics.backward(slopes)
        loss = np.asarray((losses * shares).sum())
        return CriticStep._make(map(th.from_numpy, (loss, losses[..., 0], next_pmf, target, clamped_mass)))

    def actor_step(self, obs: Any, floor_weights: th.Tensor, ent_coef: float, max_entropy: float) -> ActorStep:
        features, critic = self.extract(obs).numpy(), self.first_critic
        (probabilities, logs, action), size = self._act(self.actor, features), len(features)
        pmf = softmax(critic.forward(features, action))[0]
        cdf = pmf[:, :-1].cumsum(-1) * CDF_CEILING
        entropy = row_dots(probabilities.reshape(size, -1), logs.reshape(size, -1))[:, 0] / -max_entropy
        floor = (cdf * floor_weights.numpy()).max(-1)
        survival = 1 - cdf
        loss = ent_coef * np.maximum(floor - entropy, 0).sum() / size - np.log(survival).sum() / cdf.size

        # An atom's mass counts towards every threshold from its own on, and the last atom's towards none.
        slopes = np.zeros_like(pmf)
        np.cumsum((CDF_CEILING / cdf.size / survival)[:, ::-1], axis=-1, out=slopes[:, -2::-1])
        slopes = critic.entries[1].backward(critic.backward(pmf * (slopes - row_dots(pmf, slopes)), set_gradients=False))
        slopes = slopes.reshape(len(logs), -1) @ self.matrix.T
        pull = (floor > entropy).astype(logs.dtype) * (ent_coef / size / max_entropy)
        slopes += (logs.reshape(size, -1) * pull[:, None]).reshape(logs.shape)
        slopes = probabilities * (slopes - row_dots(probabilities, slopes))
        self.actor.backward(slopes.reshape(size, -1))
        return ActorStep._make(map(th.from_numpy, (np.asarray(loss), entropy, floor)))
