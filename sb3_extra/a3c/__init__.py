"""Asynchronous advantage actor-critic, on one machine or on a Ray cluster."""

from sb3_extra.a3c.a3c import A3C
from sb3_extra.a3c.protocol import WorkerError
from sb3_extra.nets.actor_critic import ActorCriticCnnLstmPolicy as CnnLstmPolicy
from sb3_extra.nets.actor_critic import ActorCriticCnnPolicy as CnnPolicy
from sb3_extra.nets.actor_critic import ActorCriticLstmPolicy as MlpLstmPolicy
from sb3_extra.nets.actor_critic import ActorCriticPolicy as MlpPolicy
from sb3_extra.nets.actor_critic import MultiInputActorCriticLstmPolicy as MultiInputLstmPolicy
from sb3_extra.nets.actor_critic import MultiInputActorCriticPolicy as MultiInputPolicy

__all__ = [
    "A3C",
    "CnnLstmPolicy",
    "CnnPolicy",
    "MlpLstmPolicy",
    "MlpPolicy",
    "MultiInputLstmPolicy",
    "MultiInputPolicy",
    "WorkerError",
]
