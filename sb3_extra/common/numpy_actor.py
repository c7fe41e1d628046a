"""Act with a small MLP in NumPy, where a step costs a fraction of torch's dispatch."""

from collections.abc import Callable

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy as StockPolicy
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import FlattenExtractor
from torch import nn

from sb3_extra.common.actor_critic import ActorCriticPolicy, StateDependentStdPolicy

Function = Callable[[np.ndarray], np.ndarray]

# Past this many multiply-adds in a layer there is little to gain, and NumPy's BLAS may start threads.
_MOST_WORK = 2**16


def as_numpy(layer: nn.Module) -> Function | None:
    """The same function on views of the layer's weights, which follow changes made in place. None for an unknown layer."""
    if layer._forward_hooks or layer._forward_pre_hooks:
        return None
    if type(layer) is nn.Linear and layer.bias is not None:
        weight, bias = layer.weight.detach().numpy().T, layer.bias.detach().numpy()
        return lambda inputs: inputs.dot(weight) + bias
    if type(layer) is nn.ReLU:
        return lambda inputs: np.maximum(inputs, 0)
    return np.tanh if type(layer) is nn.Tanh else None


def numpy_trunk(policy: StockPolicy, n_envs: int) -> Function | None:
    """From observations to the actor's last hidden layer, if the policy is plain enough."""
    if (
        type(policy) not in (ActorCriticPolicy, StateDependentStdPolicy)
        or policy.use_sde
        or policy.device.type != "cpu"
        or type(policy.pi_features_extractor) is not FlattenExtractor
        or not isinstance(policy.observation_space, spaces.Box)
        or is_image_space(policy.observation_space)
        or any(parameter.numel() * n_envs > _MOST_WORK for parameter in policy.parameters())
    ):
        return None
    layers = [function for layer in policy.mlp_extractor.policy_net if (function := as_numpy(layer))]
    if len(layers) < len(policy.mlp_extractor.policy_net):
        return None

    def trunk(obs: np.ndarray) -> np.ndarray:
        values = obs.reshape(len(obs), -1).astype(np.float32, copy=False)
        for layer in layers:
            values = layer(values)
        return values

    return trunk
