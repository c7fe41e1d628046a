from sb3_extra.dqn.dqn import DQN
from sb3_extra.dqn.policies import CnnPolicy, MlpPolicy, MultiInputPolicy
from sb3_extra.dqn.presets import DoubleDQN, DuelingDoubleDQN, DuelingDQN, Rainbow

__all__ = ["DQN", "CnnPolicy", "DoubleDQN", "DuelingDQN", "DuelingDoubleDQN", "MlpPolicy", "MultiInputPolicy", "Rainbow"]
