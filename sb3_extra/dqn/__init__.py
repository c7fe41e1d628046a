from sb3_extra.dqn.dqn import DQN
from sb3_extra.dqn.policies import CnnLstmPolicy, CnnPolicy, MlpLstmPolicy, MlpPolicy, MultiInputLstmPolicy, MultiInputPolicy
from sb3_extra.dqn.presets import DoubleDQN, DuelingDoubleDQN, DuelingDQN, Rainbow

__all__ = [
    "DQN",
    "CnnLstmPolicy",
    "CnnPolicy",
    "DoubleDQN",
    "DuelingDQN",
    "DuelingDoubleDQN",
    "MlpLstmPolicy",
    "MlpPolicy",
    "MultiInputLstmPolicy",
    "MultiInputPolicy",
    "Rainbow",
]
