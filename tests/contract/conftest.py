import pytest

import sb3_extra
from sb3_extra import DQN, SDAC, Rainbow
from sb3_extra.common.saving.known import CLASS_NAMES


@pytest.fixture(params=CLASS_NAMES)
def cls(request):
    return getattr(sb3_extra, request.param)


@pytest.fixture(params=[SDAC, DQN, Rainbow], ids=lambda cls: cls.__name__)
def off_policy(request):
    return request.param
