"""Measure how the algorithms do on the kinds of environment that they translate.

python -m benchmarks.studies.environments mixed --algorithm SDAC --steps 10000 --seed 0 1 2
python -m benchmarks.studies.environments taxi --algorithm Rainbow --steps 30000 --seed 0 1 2
python -m benchmarks.studies.environments tictactoe --algorithm Rainbow --steps 100000 --seed 0 1 2
"""

import argparse
import functools
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import sb3_extra
from sb3_extra.evaluation.playing import Player


class Workshop(gym.Env):
    """Ten parts come in turn, each of one of three materials and with a hardness from 0 to 1. A third number counts them.

    The tool with the material's number pays 1, less the force's error as a share of its range. Another tool pays half of
    that. Each tool has its own best force, so the best policy scores 10, and a random one about 4.6.
    """

    observation_space = spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 1, (1,)), spaces.Box(0, 10, (1,))])
    action_space = spaces.Dict(tool=spaces.Discrete(3), force=spaces.Box(0, 200, (1,)))

    def _next_part(self) -> Any:
        self.part = int(self.np_random.integers(3)), self.np_random.random(1, np.float32)
        return *self.part, np.float32([self.done])

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.done = 0
        return self._next_part(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        material, (hardness,) = self.part
        best_force = (200 * hardness, 200 * (1 - hardness), 50 + 100 * hardness**2)[action["tool"]]
        reward = (1 - abs(action["force"][0] - best_force) / 200) / (1 if action["tool"] == material else 2)
        self.done += 1
        return self._next_part(), float(reward), self.done == 10, False, {}


#: The environment, and the episodes of the final score.
TASKS: dict[str, tuple[Any, int]] = {
    "mixed": (Workshop, 100),
    "blackjack": ("Blackjack-v1", 20_000),
    "taxi": ("Taxi-v4", 100),
    "doorkey": ("MiniGrid-DoorKey-5x5-v0", 50),
}
LINES = [(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)]
Board = tuple[int, ...]


def final_score(task: str, algorithm: type, policy: str, steps: int, seed: int) -> str:
    env, n_episodes = TASKS[task]
    model = algorithm(policy, env, seed=seed).learn(steps)
    return f"{np.mean([each.score for each in Player(model, model.wrap_env(env)).play(n_episodes, 10_000 + seed)]):.3f}"


def _has_won(board: Board, player: int) -> bool:
    return any(all(board[square] == player for square in line) for line in LINES)


def _moves(board: Board, player: int) -> dict[int, Board]:
    return {square: (*board[:square], player, *board[square + 1 :]) for square in range(9) if not board[square]}


@functools.cache
def _minimax(board: Board, player: int) -> int:
    values = (-_minimax(after, -player) for after in _moves(board, player).values())
    return -1 if _has_won(board, -player) else max(values, default=0)


def tic_tac_toe(algorithm: type, policy: str, steps: int, seed: int) -> str:
    """The exact chances after self-play, against a player who draws among all moves, and one who draws among the best."""
    from pettingzoo.classic.tictactoe import tictactoe

    model = algorithm(policy, tictactoe.raw_env, seed=seed).learn(steps)

    @functools.cache
    def wins_and_losses(board: Board, player: int, is_perfect: bool) -> np.ndarray:
        moves, marks = _moves(board, player), np.reshape(board, (3, 3))
        if (ended := np.array([_has_won(board, 1), _has_won(board, -1)], float)).any() or not moves:
            return ended
        if player == 1:
            obs = {"observation": np.stack([marks == 1, marks == -1], -1), "action_mask": marks.ravel() == 0}
            options = [moves[model.predict({key: part.astype(np.int8) for key, part in obs.items()}, deterministic=True)[0]]]
        else:
            options = [after for after in moves.values() if not is_perfect or -_minimax(after, 1) == _minimax(board, -1)]
        return np.mean([wins_and_losses(after, -player, is_perfect) for after in options], axis=0)

    random, perfect = ([wins_and_losses((0,) * 9, first, kind) for first in (1, -1)] for kind in (False, True))
    wins, losses = np.mean(random, axis=0)
    return (
        f"wins {wins:.1%} and loses {losses:.1%} against a random player. Against perfect play it loses "
        f"{perfect[0][1]:.1%} from the first seat, and {perfect[1][1]:.1%} from the second"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("tictactoe", *TASKS))
    parser.add_argument("--algorithm", default="SDAC")
    parser.add_argument("--policy", default="MlpPolicy")
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--seed", type=int, nargs="+", default=[0])
    args = parser.parse_args()
    measure = tic_tac_toe if args.what == "tictactoe" else functools.partial(final_score, args.what)
    for seed in args.seed:
        score = measure(getattr(sb3_extra, args.algorithm), args.policy, args.steps, seed)
        print(f"{args.algorithm}, seed {seed}: {score}", flush=True)
