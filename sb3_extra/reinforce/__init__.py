"""REINFORCE with a baseline."""

from sb3_extra.nets.actor_critic import ActorCriticCnnLstmPolicy as CnnLstmPolicy
from sb3_extra.nets.actor_critic import ActorCriticCnnPolicy as CnnPolicy
from sb3_extra.nets.actor_critic import ActorCriticLstmPolicy as MlpLstmPolicy
from sb3_extra.nets.actor_critic import ActorCriticPolicy as MlpPolicy
from sb3_extra.nets.actor_critic import MultiInputActorCriticLstmPolicy as MultiInputLstmPolicy
from sb3_extra.nets.actor_critic import MultiInputActorCriticPolicy as MultiInputPolicy
from sb3_extra.reinforce.reinforce import REINFORCE

__all__ = ["REINFORCE", "CnnLstmPolicy", "CnnPolicy", "MlpLstmPolicy", "MlpPolicy", "MultiInputLstmPolicy", "MultiInputPolicy"]
