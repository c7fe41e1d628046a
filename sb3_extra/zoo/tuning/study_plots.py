"""Draw a study's history and its parameters' importance, without a display."""

import numpy as np
import optuna
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from optuna.importance import PedAnovaImportanceEvaluator, get_param_importances
from optuna.trial import TrialState

from sb3_extra.zoo.tuning.objectives import Objective
from sb3_extra.zoo.tuning.stages import is_start

_MIN_TRIALS_FOR_IMPORTANCE = 4


def plot_history(study: optuna.Study, objective: Objective) -> Figure:
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    complete = study.get_trials(states=[TrialState.COMPLETE])
    numbers, values = [trial.number for trial in complete], np.array([trial.value for trial in complete])
    axes.plot(numbers, objective.sign * values, "o", label="complete")
    axes.step(numbers, objective.sign * np.maximum.accumulate(values), where="post", label="best so far")
    for trial in filter(is_start, complete):
        axes.axhline(objective.sign * (trial.value or 0), color="grey", linestyle="--", label="starting config")
    for state, label, style in ((TrialState.PRUNED, "pruned", "k|"), (TrialState.FAIL, "failed", "rx")):
        if ended := [trial.number for trial in study.get_trials(states=[state])]:
            axes.plot(ended, [0.02] * len(ended), style, transform=axes.get_xaxis_transform(), label=label)
    axes.set(xlabel="trial", ylabel=objective.label, title="The search, on one seed per trial")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(loc="outside right upper")
    return figure


def importances(study: optuna.Study) -> dict[str, float]:
    """By PED-ANOVA over the trials' ranks, so that pruned trials count too: they show where the bad values are."""
    trials = [t for t in study.get_trials(states=[TrialState.COMPLETE, TrialState.PRUNED]) if not is_start(t)]
    if len(trials) < _MIN_TRIALS_FOR_IMPORTANCE:
        return {}
    trials.sort(key=lambda t: (t.state == TrialState.COMPLETE, t.state == TrialState.PRUNED and t.last_step, t.value))
    ranked = optuna.create_study(direction="maximize")
    for rank, trial in enumerate(trials):
        ranked.add_trial(optuna.create_trial(params=trial.params, distributions=trial.distributions, value=rank))
    return get_param_importances(ranked, evaluator=PedAnovaImportanceEvaluator(target_quantile=max(0.25, 2 / len(trials))))


def plot_importance(study: optuna.Study) -> Figure:
    importance = importances(study)
    figure = Figure(figsize=(8, 1.5 + 0.35 * len(importance)), layout="constrained")
    axes = figure.subplots()
    axes.barh(list(importance)[::-1], list(importance.values())[::-1])
    too_few = f"Importance needs at least {_MIN_TRIALS_FOR_IMPORTANCE} sampled trials"
    axes.set(xlabel="share", title="How much each setting sets the best trials apart" if importance else too_few)
    return figure
