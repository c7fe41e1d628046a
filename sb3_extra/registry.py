"""The one table of algorithms. They are named here, and not imported, because they import this package."""

from typing import NamedTuple


class Entry(NamedTuple):
    class_name: str
    module: str
    #: The default search space, by its name in ``zoo/tuning/default_spaces.py``.
    search_space: str


#: By rl-zoo's name, which is also that of the algorithm's file in ``zoo_configs/``.
ALGORITHMS = {
    "sdac": Entry("SDAC", "sb3_extra.sdac", "sdac"),
    "extra_dqn": Entry("DQN", "sb3_extra.dqn", "dqn"),
    "double_dqn": Entry("DoubleDQN", "sb3_extra.dqn", "dqn"),
    "dueling_dqn": Entry("DuelingDQN", "sb3_extra.dqn", "dqn"),
    "dueling_double_dqn": Entry("DuelingDoubleDQN", "sb3_extra.dqn", "dqn"),
    "rainbow": Entry("Rainbow", "sb3_extra.dqn", "dqn"),
    "a3c": Entry("A3C", "sb3_extra.a3c", "a2c"),
    "reinforce": Entry("REINFORCE", "sb3_extra.reinforce", "reinforce"),
}
