"""``losses.dqn_step`` in NumPy, for the commonest settings. B is the batch, m the actions and K the atoms."""

import numpy as np
import torch as th

from sb3_extra.common.buffers import Batch
from sb3_extra.common.fast.numpy_backprop import Network, is_plain, project, row_dots, softmax
from sb3_extra.dqn.losses import Recipe, Step
from sb3_extra.dqn.networks import QNetwork


class NumpyStep:
    def __init__(self, online: QNetwork, target: QNetwork) -> None:
        self.online, self.target = (Network(list(network.q_net)[::2]) for network in (online, target))
        self.extract = lambda obs: online.features_extractor.forward(online.preprocess.forward(obs)).numpy()
        self.dueling, self.n_outputs = online.dueling, online.shape[-1]

    @staticmethod
    def can_train(network: th.nn.Module) -> bool:
        return (
            type(network) is QNetwork and network.shape[1] == 1 and is_plain(network.features_extractor, network.activation_fn)
        )

    @staticmethod
    def can_follow(recipe: Recipe, batch: Batch) -> bool:
        return recipe.loss != "quantile" and recipe.munchausen is None and batch.next_action_masks is None

    def _outputs(self, network: Network, features: np.ndarray, noisy: bool = False) -> np.ndarray:
        """(B, m, K)"""
        outputs = network.forward(features, noisy=noisy).reshape(len(features), -1, self.n_outputs)
        if not self.dueling:
            return outputs
        advantages = outputs[:, 1:]
        return advantages + (outputs[:, 0] - np.einsum("bmk->bk", advantages) / advantages.shape[1])[:, None]

    def __call__(self, recipe: Recipe, batch: Batch) -> Step:
        """It also sets the gradients."""
        bins, rows = recipe.grid.from_stored(batch.actions).numpy()[:, 0], np.arange(len(batch.rewards))
        rewards, discounts = batch.rewards.numpy(), batch.bootstrap_discounts(recipe.gamma).numpy()
        features = self.extract(batch.next_observations)
        outputs = self._outputs(self.target, features)
        values = self._outputs(self.online, features) if recipe.double_q else outputs.copy()
        if recipe.support is not None:
            atoms = recipe.support.atoms.numpy()
            values = softmax(values)[0] @ atoms
        future = outputs[rows, values.reshape(len(rows), -1).argmax(-1)]

        outputs = self._outputs(self.online, self.extract(batch.observations), noisy=True)
        predicted, clamped_mass = outputs[rows, bins], None
        if recipe.support is not None:
            target, clamped_mass = project(softmax(future)[0], rewards, discounts, atoms)
            slopes, logs = softmax(predicted)
            slopes -= target
            errors = losses = -row_dots(logs, target)
            if batch.weights is not None:
                errors = losses + row_dots(target, np.log(target + 1e-12))
        else:
            gaps = predicted - (rewards + discounts * future)
            slopes, errors = 2 * gaps if recipe.loss == "mse" else gaps.clip(-1, 1), np.abs(gaps)
            losses = gaps * gaps if recipe.loss == "mse" else slopes * (gaps - slopes / 2)
        shares = 1 / len(rows) if batch.weights is None else batch.weights.numpy() / len(rows)
        slopes *= shares

        spread = np.zeros((len(rows), outputs.shape[1] + self.dueling, self.n_outputs), outputs.dtype)
        if self.dueling:
            spread[:, 0], spread[:, 1:] = slopes, slopes[:, None] / -outputs.shape[1]
        spread[rows, bins + self.dueling] += slopes
        self.online.backward(spread.reshape(len(rows), -1))
        parts = np.asarray((losses * shares).sum()), None if batch.weights is None else errors[:, 0], clamped_mass
        return Step._make(None if part is None else th.from_numpy(part) for part in parts)
