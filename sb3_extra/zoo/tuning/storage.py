"""Open and read a study's storage: a journal file, or a database that several machines share."""

import contextlib
import importlib.util
import json
import re
import shutil
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import optuna
from optuna.storages import BaseStorage, JournalStorage, RDBStorage
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock
from optuna.trial import TrialState
from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER
from sqlalchemy.exc import IntegrityError, ProgrammingError, SQLAlchemyError

from sb3_extra.common.checks import check_choice
from sb3_extra.registry import ALGORITHMS
from sb3_extra.saving.migrations.zoo import study_format, upgrade_config
from sb3_extra.saving.secrets import find_secrets, redact
from sb3_extra.zoo.config.yaml_io import parse_yaml
from sb3_extra.zoo.tuning.spaces import convert_for_zoo

_ATTEMPTS = 5


@contextlib.contextmanager
def open_storage(location: str) -> Iterator[BaseStorage]:
    """While it is open, Optuna is quiet, and the database's errors are short and hold no password."""
    verbosity, storage = optuna.logging.get_verbosity(), None
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        storage = _database(location) if "://" in location else _journal(Path(location).expanduser())
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            yield storage
    except (SQLAlchemyError, optuna.exceptions.StorageInternalError) as error:
        cause = getattr(error, "orig", None) or error.__cause__ or error
        reason = redact(" ".join(str(cause).split()), find_secrets(location).values())
        raise ConnectionError(f"Can't use the database {redact(location)}: {reason}") from None
    finally:
        optuna.logging.set_verbosity(verbosity)
        if isinstance(storage, RDBStorage):
            storage.engine.dispose()


class _MendingLock(JournalFileOpenLock):
    """Cuts a torn write off the journal before anything is added, since Optuna can't read past one."""

    def __init__(self, path: Path) -> None:
        super().__init__(str(path))
        self.path, self.whole_bytes = path, 0

    def acquire(self) -> bool:
        super().acquire()
        try:
            self._mend()
        except BaseException:
            self.release()
            raise
        return True

    def _mend(self) -> None:
        with open(self.path, "r+b") as file:
            file.seek(self.whole_bytes)
            with contextlib.suppress(ValueError):
                while (line := file.readline()).endswith(b"\n") and json.loads(line):
                    self.whole_bytes += len(line)
            if line:
                copy = shutil.copyfile(self.path, f"{self.path}.damaged-{self.whole_bytes}")
                warnings.warn(f"{self.path} goes on from before a damaged line. What it held is in {copy}.", stacklevel=2)
                file.truncate(self.whole_bytes)


def _journal(path: Path) -> BaseStorage:
    if path.suffix != ".log":
        raise ValueError("`storage` must be a file that ends in .log, or a URL such as postgresql://user@host/database.")
    path.parent.mkdir(parents=True, exist_ok=True)
    backend = JournalFileBackend(str(path), lock := _MendingLock(path))
    with contextlib.suppress(OSError):  # A study can be read where it can't be written.
        lock.acquire()
        lock.release()
    return JournalStorage(backend)


def _database(url: str) -> BaseStorage:
    if url.partition("?")[0].count("@") > 1:
        raise ValueError("The storage URL has more than one @. Write the one in the password as %40.")
    if re.match(r"postgres(ql)?://", url):
        driver = "psycopg" if importlib.util.find_spec("psycopg") or not importlib.util.find_spec("psycopg2") else "psycopg2"
        url = f"postgresql+{driver}://{url.partition('://')[2]}"
    attempts_left = _ATTEMPTS
    while True:
        try:
            return RDBStorage(url, engine_kwargs={"pool_pre_ping": True})
        except ImportError as error:
            raise ValueError(f"The database's driver is missing ({error.__cause__}). The `postgres` extra has one.") from None
        except ValueError:
            raise ValueError("The storage URL can't be read. Write it as postgresql://user:password@host:5432/name.") from None
        except (IntegrityError, ProgrammingError):
            # Workers that start together on an empty database all try to create its tables.
            attempts_left -= 1
            if not attempts_left:
                raise
            time.sleep(1)


def trial_settings(algo: str, storage: str, study_name: str | None, number: int | None) -> dict[str, Any]:
    """The settings of a trial of ``tune`` or of rl-zoo's own search. By default, of the one that scored best."""
    if "://" not in storage and not Path(storage).is_file():
        raise ValueError(f"There is no study file {storage}.")
    with open_storage(storage) as opened:
        names = optuna.get_all_study_names(opened)
        name = study_name or next(iter(names), "")
        check_choice("--study-name", name, names)
        study = optuna.load_study(study_name=name, storage=opened)
        trials = study.get_trials(states=[TrialState.COMPLETE] if number is None else None)
        if not trials or (number is not None and not 0 <= number < len(trials)):
            raise ValueError(f"The study {name!r} has {len(trials)} trials to choose from, numbered from 0.")
        trial, version = study.best_trial if number is None else trials[number], study_format(study.user_attrs)
    if "config" in trial.user_attrs:
        return upgrade_config(algo, parse_yaml(trial.user_attrs["config"], f"Trial {trial.number}"), version)
    return convert_for_zoo(algo, trial.params) if algo in ALGORITHMS else HYPERPARAMS_CONVERTER[algo](trial.params)
