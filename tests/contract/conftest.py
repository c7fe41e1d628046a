import pytest

import sb3_extra
from sb3_extra import DQN, SDAC, Rainbow
from sb3_extra.saving.known import CLASS_NAMES

# These only set some of the switches that Rainbow has on and DQN has off.
BETWEEN_DQN_AND_RAINBOW = {"DoubleDQN", "DuelingDQN", "DuelingDoubleDQN"}


@pytest.fixture(params=[name for name in CLASS_NAMES if name not in BETWEEN_DQN_AND_RAINBOW])
def cls(request):
    return getattr(sb3_extra, request.param)


@pytest.fixture(params=[SDAC, DQN, Rainbow], ids=lambda cls: cls.__name__)
def off_policy(request):
    return request.param
