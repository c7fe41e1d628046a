import pytest

from sb3_extra import A3C, DQN, REINFORCE, SDAC, Rainbow


@pytest.fixture(params=[SDAC, DQN, Rainbow, REINFORCE, A3C], ids=lambda cls: cls.__name__)
def cls(request):
    """Each algorithm. The other presets are DQN with some of Rainbow's switches."""
    return request.param


@pytest.fixture(params=[SDAC, DQN, Rainbow], ids=lambda cls: cls.__name__)
def off_policy(request):
    return request.param
