"""rl-zoo's names for our algorithms, and where their configs are."""

from pathlib import Path

#: rl-zoo's name for each class that ``sb3_extra`` exports.
ALGORITHMS = {
    "sdac": "SDAC",
    "extra_dqn": "DQN",
    "double_dqn": "DoubleDQN",
    "dueling_dqn": "DuelingDQN",
    "dueling_double_dqn": "DuelingDoubleDQN",
    "rainbow": "Rainbow",
    "a3c": "A3C",
    "reinforce": "REINFORCE",
}


def packaged_config(algo: str) -> Path:
    """The YAML file of one of our algorithms: inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    folder = package / "zoo_configs"
    return (folder if folder.is_dir() else package.parent / "zoo_configs") / f"{algo}.yml"
