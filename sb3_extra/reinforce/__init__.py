"""REINFORCE with a baseline."""

from sb3_extra.common.nets.actor_critic import ActorCriticCnnPolicy as CnnPolicy
from sb3_extra.common.nets.actor_critic import ActorCriticPolicy as MlpPolicy
from sb3_extra.common.nets.actor_critic import MultiInputActorCriticPolicy as MultiInputPolicy
from sb3_extra.reinforce.reinforce import REINFORCE

__all__ = ["REINFORCE", "CnnPolicy", "MlpPolicy", "MultiInputPolicy"]
