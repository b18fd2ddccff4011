"""Optuna chooses the trials here, follows their reports, and cancels those that are falling behind."""

import time

import optuna

from nexus.client import Client, current_run

EPOCHS = 20


def train(rate: float) -> float:
    """Minimise (weight - 3)² by gradient descent. The pause stands for an epoch's work."""
    weight = 0.0
    for epoch in range(EPOCHS):
        time.sleep(0.05)
        weight -= rate * 2 * (weight - 3)
        current_run().report(epoch=epoch, loss=(weight - 3) ** 2, progress=(epoch + 1) / EPOCHS)
    return (weight - 3) ** 2


def objective(trial: optuna.Trial) -> float:
    run = nexus.submit(train, {"rate": trial.suggest_float("rate", 0.001, 0.3, log=True)}, tag="pruning")
    for report in run.reports():
        trial.report(report["loss"], report["epoch"])
        if trial.should_prune():
            run.cancel("pruned")
            raise optuna.TrialPruned
    return float(run.result())


with Client.local() as nexus:
    pruner, sampler = optuna.pruners.MedianPruner(n_startup_trials=2), optuna.samplers.TPESampler(seed=1)
    study = optuna.create_study(pruner=pruner, sampler=sampler)
    study.optimize(objective, n_trials=8)
pruned = study.get_trials(states=[optuna.trial.TrialState.PRUNED])
print(
    f"Pruned {len(pruned)} of {len(study.trials)} trials. The best rate is {study.best_params['rate']:.3f}."
)
