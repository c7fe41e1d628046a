"""The files of ``policy.save``, which are SB3's with the number of their format."""

import io
import types
import zipfile
from typing import Any

import torch as th
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.utils import get_device

from sb3_extra.saving.files import Target, atomic_write, open_to_read
from sb3_extra.saving.migrations.base import policy_file
from sb3_extra.saving.migrations.chain import FORMAT_VERSION, SavedPolicy, upgrade
from sb3_extra.saving.pickles import SafeUnpickler, TrustingUnpickler, explaining_failure


class StoredPolicy(BasePolicy):
    """List this before SB3's class among a policy's bases."""

    def save(self, path: Target, network: str | None = None) -> None:
        """Write the policy's arguments and weights. An earlier file stays whole unless this succeeds.

        :param network: The name of the network that :func:`load_policy` is to return in place of the policy.
        """
        saved = {"state_dict": self.state_dict(), "data": self._get_constructor_parameters(), "format": FORMAT_VERSION}
        if network is not None:
            saved |= {"policy_class": type(self), "network": network}
        th.save(saved, content := io.BytesIO())
        with atomic_write(path) as file:
            file.write(content.getbuffer())

    def upgrade_weights(self, weights: dict[str, Any], version: int) -> None:
        """Bring a ``state_dict`` that this policy had in a file of that format up to today's, in place."""
        upgrade(SavedPolicy.of(type(self), self._get_constructor_parameters(), weights), version)

    @classmethod
    def load(cls, path: Target, device: th.device | str = "auto", *, allow_pickle: bool = False) -> Any:
        """As in SB3, but nothing in the file is run without ``allow_pickle``."""
        return load_policy(cls, path, device, allow_pickle)


def load_policy(cls: type[BasePolicy] | None, path: Target, device: th.device | str, allow_pickle: bool) -> Any:
    """Open a policy's file, or with None for ``cls`` the file of one of its networks."""
    reader = types.SimpleNamespace(Unpickler=TrustingUnpickler if allow_pickle else SafeUnpickler, __name__="sb3_extra")
    with open_to_read(path, "") as file, explaining_failure(path):
        # torch would run a TorchScript archive, which has constants.
        if not zipfile.is_zipfile(file) or any(name.endswith("constants.pkl") for name in zipfile.ZipFile(file).namelist()):
            raise ValueError(f"{path} is cut short, or is not a saved policy.")
        file.seek(0)
        saved = policy_file(th.load(file, "cpu", reader, weights_only=False))
    cls = saved.get("policy_class", cls)
    if not isinstance(cls, type) or not issubclass(cls, BasePolicy):
        raise ValueError(f"{path} holds a whole policy. Open it with the `load` of the policy's class.")
    content = SavedPolicy.of(cls, saved["data"], saved["state_dict"])
    upgrade(content, saved["format"])
    policy = cls(**content.arguments)
    policy.load_state_dict(content.weights)
    policy.to(get_device(device))
    return policy.get_submodule(saved.get("network", ""))
