"""Log a run to Weights & Biases."""

import argparse
import contextlib
import sys
import time
from collections.abc import Iterator
from typing import Any

import stable_baselines3

from sb3_extra.cli.run_flags import flags_of
from sb3_extra.saving.secrets import redact, without_secrets


@contextlib.contextmanager
def tracking(args: argparse.Namespace, settings: dict[str, Any]) -> Iterator[None]:
    """With ``--track``, a Weights & Biases run that follows the TensorBoard log, named and tagged as rl-zoo does."""
    if not args.track:
        yield
        return
    try:
        import wandb
    except ImportError:
        raise ValueError("--track needs Weights & Biases: pip install wandb") from None

    # Weights & Biases records the command line.
    sys.argv, sys.orig_argv = ([redact(word, args.secrets) for word in words] for words in (sys.argv, sys.orig_argv))
    name = f"{args.env.replace('/', '-')}__{args.algo}__{args.seed}__{int(time.time())}"
    args.tensorboard_log = args.tensorboard_log or f"runs/{name}"
    tracked = wandb.init(
        name=name,
        project=args.wandb_project_name,
        entity=args.wandb_entity,
        group=args.wandb_group,
        tags=[*args.wandb_tags, f"v{stable_baselines3.__version__}"],
        config=without_secrets(flags_of(args) | {"saved_hyperparams": settings}),
        sync_tensorboard=True,
    )
    # As a context manager it would print an error's traceback, with any secret in that.
    exit_code = 1
    try:
        yield
        exit_code = 0
    finally:
        tracked.finish(exit_code)
