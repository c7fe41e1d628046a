"""What a checkpoint holds of a run's evaluation. A report's newer fields are None where a file lacks them."""

import pkgutil
from typing import Any

from sb3_extra.saving.migrations.chain import MOVED, current_name, step

_PACKAGE = "sb3_extra.common.evaluation"
_STATE = f"{_PACKAGE}.progress.AutoRun"
MOVED[_STATE] = f"{_PACKAGE}.state.EvaluationState"
MOVED[f"{_PACKAGE}.progress.Candidate"] = f"{_PACKAGE}.state.Candidate"


def _made(name: str, *arguments: Any, **keywords: Any) -> Any:
    return pkgutil.resolve_name(current_name(f"{_PACKAGE}.{name}"))(*arguments, **keywords)


def _statistics(of_vec_normalize: dict[str, Any], of_members: list[Any]) -> Any:
    cls = pkgutil.resolve_name(current_name("sb3_extra.common.saving.statistics.Statistics"))
    return cls(of_vec_normalize or None, {"obs_rms": of_members} if of_members else None)


@step(1, _STATE)
def _from_one_best_policy(state: dict[str, Any]) -> None:
    """Format 1 kept one policy, which had played ten episodes or more, and no history."""
    if "best_weights" not in state:
        return
    old, candidates = dict(state), []
    if old["best_weights"]:
        policy = _made("snapshots.Snapshot", old["best_step"], old["best_weights"], _statistics(old["best_statistics"], []))
        candidates = [
            _made("state.Candidate", _made("history.Evaluation", policy.steps, 0.0, old["best_score"], 0.0, 10), policy)
        ]
    state.clear()
    state.update(interval=old["interval"], start=None, next_evaluation=old["next_evaluation"], seconds=0.0, history=[])
    state.update(stop_reason="solved" if old["solved"] else None, candidates=candidates, recent=[], varied=False)


@step(2, _STATE)
def _add_the_plan(state: dict[str, Any]) -> None:
    """The random policy's returns are dropped, since it now plays the seeds of the final score."""
    if "interval" not in state:
        return
    old = dict(state)
    state.clear()
    state.update({name: old[name] for name in ("start", "next_evaluation", "stop_reason", "history", "candidates", "varied")})
    state.update(plan=_made("state.Plan", stops=True), elapsed=old["seconds"], n_episodes=len(old["recent"]))
    state.update(returns=[([], []) for _ in old["history"]], baselines={}, pending=[])


@step(2, f"{_PACKAGE}.snapshots.Snapshot")
def _join_the_statistics(snapshot: dict[str, Any]) -> None:
    if "local" in snapshot:
        members = [[vars(running)] for running in snapshot.pop("local") + snapshot.pop("remote")]
        snapshot["statistics"] = _statistics(snapshot["statistics"], members)
