"""The players that judge a policy for tic-tac-toe or Connect Four. A board has 1 for its marks, and -1 for theirs."""

import functools
import itertools
from typing import Any

import numpy as np

Board = tuple[int, ...]
GAMES = 1000


def _lines(height: int, width: int, length: int) -> list[list[int]]:
    """The squares of each line that wins."""
    lines = []
    for row, column, (down, right) in itertools.product(range(height), range(width), ((0, 1), (1, 0), (1, 1), (1, -1))):
        if row + down * (length - 1) < height and 0 <= column + right * (length - 1) < width:
            lines.append([(row + down * step) * width + column + right * step for step in range(length)])
    return lines


def _models_move(model: Any, marks: np.ndarray, legal: np.ndarray) -> int:
    obs = {"observation": np.stack([marks == 1, marks == -1], -1).astype(np.int8), "action_mask": legal.astype(np.int8)}
    return int(model.predict(obs, deterministic=True)[0])


# Tic-tac-toe

_THREES = _lines(3, 3, 3)


def tic_tac_toe() -> Any:
    from pettingzoo.classic.tictactoe import tictactoe

    return tictactoe.raw_env()


def _has_three(board: Board, player: int) -> bool:
    return any(all(board[square] == player for square in line) for line in _THREES)


def _moves(board: Board, player: int) -> dict[int, Board]:
    return {square: (*board[:square], player, *board[square + 1 :]) for square in range(9) if not board[square]}


@functools.cache
def _minimax(board: Board, player: int) -> int:
    values = (-_minimax(after, -player) for after in _moves(board, player).values())
    return -1 if _has_three(board, -player) else max(values, default=0)


def judge_tic_tac_toe(model: Any) -> str:
    """The exact chances against a player who draws among all moves, and against one who draws among the best."""

    @functools.cache
    def wins_and_losses(board: Board, player: int, is_perfect: bool) -> np.ndarray:
        moves, marks = _moves(board, player), np.reshape(board, (3, 3))
        if (ended := np.array([_has_three(board, 1), _has_three(board, -1)], float)).any() or not moves:
            return ended
        if player == 1:
            options = [moves[_models_move(model, marks, marks.ravel() == 0)]]
        else:
            options = [after for after in moves.values() if not is_perfect or -_minimax(after, 1) == _minimax(board, -1)]
        return np.mean([wins_and_losses(after, -player, is_perfect) for after in options], axis=0)

    random, perfect = ([wins_and_losses((0,) * 9, first, kind) for first in (1, -1)] for kind in (False, True))
    wins, losses = np.mean(random, axis=0)
    return (
        f"wins {wins:.1%} and loses {losses:.2%} against a random player. Against perfect play it loses "
        f"{perfect[0][1]:.2%} from the first seat, and {perfect[1][1]:.2%} from the second"
    )


# Connect Four

_FOURS_THROUGH = [[line for line in _lines(6, 7, 4) if square in line] for square in range(42)]


def connect_four() -> Any:
    from pettingzoo.classic.connect_four import connect_four

    return connect_four.raw_env()


def _open_squares(board: list[int]) -> dict[int, int]:
    """Where a piece would land, by its column."""
    return {column: column + 7 * (board[column::7].count(0) - 1) for column in range(7) if not board[column]}


def _wins_at(board: list[int], square: int, player: int) -> bool:
    return any(board[a] + board[b] + board[c] + board[d] == 3 * player for a, b, c, d in _FOURS_THROUGH[square])


def _two_ply_value(board: list[int], square: int) -> int:
    """For the search's move: 1 if it wins, -1 if the reply can, and otherwise 0."""
    if _wins_at(board, square, -1):
        return 1
    after = [*board[:square], -1, *board[square + 1 :]]
    return -any(_wins_at(after, reply, 1) for reply in _open_squares(after).values())


def _play(model: Any, player: int, searches: bool, generator: np.random.Generator) -> int:
    """The winner of one game that ``player`` begins, or 0. The opponent draws among the moves that look best to it."""
    board = [0] * 42
    while squares := _open_squares(board):
        if player == 1:
            square = squares[_models_move(model, np.reshape(board, (6, 7)), np.equal(board[:7], 0))]
        else:
            values = {square: _two_ply_value(board, square) if searches else 0 for square in squares.values()}
            square = generator.choice([square for square, value in values.items() if value == max(values.values())])
        if _wins_at(board, square, player):
            return player
        board[square], player = player, -player
    return 0


def judge_connect_four(model: Any, seed: int) -> str:
    """Half of the games against each opponent are from either seat."""
    generator, results = np.random.default_rng(seed), []
    for name, searches in (("a random player", False), ("a two-ply search", True)):
        winners = np.array([_play(model, (-1) ** game, searches, generator) for game in range(GAMES)])
        results.append(f"wins {np.mean(winners == 1):.1%} and loses {np.mean(winners == -1):.1%} against {name}")
    return ", and ".join(results)
