from sb3_extra.sdac.policies import CnnPolicy, MlpPolicy, MultiInputPolicy
from sb3_extra.sdac.sdac import SDAC

__all__ = ["SDAC", "CnnPolicy", "MlpPolicy", "MultiInputPolicy"]
