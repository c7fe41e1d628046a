import gymnasium as gym
import pytest
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_extra import DQN, resume
from sb3_extra.checkpoint import objects
from sb3_extra.saving.secrets import find_secrets, redact, without_secrets
from tests.envs import RandomEnv, same_weights
from tests.saving.helpers import tiny
from tests.saving.test_resume import crashed


@pytest.mark.parametrize(
    "arguments",
    [
        {"url": "postgresql://me:hunter2@db/x"},
        {"url": "postgresql://me:p@ss hunter2@db/x"},
        {"url": "https://hunter2hunter2hunter2@host/x"},
        {"url": "https://host/x?user=me&access_token=hunter2"},
        {"dsn": "host=db password=hunter2 port=1"},
        {"apiKey": "hunter2"},
        {"key": b"hunter2"},
        {"client": [{"headers": {"X-Auth-Token": "hunter2"}}]},
        {"auth": ("me", "hunter2")},
    ],
)
def test_a_secret_is_found_and_hidden(arguments):
    assert any("hunter2" in secret for secret in find_secrets(arguments).values())
    assert "hunter2" not in str(without_secrets(arguments)) and not find_secrets(without_secrets(arguments))
    assert "hunter2" not in redact(f"Can't make it with {arguments}.", find_secrets(arguments).values())


def test_a_password_may_be_a_number():
    assert without_secrets({"password": 123456, "token": 2}) == {"password": "***", "token": 2}
    data = objects.dump([123456, 1234567], [], secrets=find_secrets({"password": 123456}))
    assert objects.load(data, [], find_secrets({"password": 7777})) == [7777, 1234567]


def test_the_tasks_own_arguments_stay():
    arguments = {"obs_key": "state", "max_tokens": 5, "use_key": True, "keys": ["a"], "url": "ssh://git@host:22/x?a=b"}
    assert without_secrets(arguments) == arguments and not find_secrets(arguments)


def test_the_rest_of_a_url_stays():
    assert redact("--storage=postgresql://db:db@host/x") == "--storage=postgresql://db:***@host/x"
    assert redact("--storage=postgresql:///db?password=x&user=me") == "--storage=postgresql:///db?password=***&user=me"


class Remote(RandomEnv):
    def __init__(self, url, api_key):
        super().__init__()
        self.connection, self.api_key = {"address": url, "header": f"Bearer {api_key}".encode()}, api_key


def test_no_file_of_a_run_holds_a_secret_and_it_resumes_with_a_new_one(tmp_path):
    def make(secret):
        spec = gym.envs.registration.EnvSpec("Remote-v0", Remote)
        return gym.make(spec, url=f"db://me:{secret}@host/x", api_key=secret[::-1])

    crashed(tiny(DQN, make("hunter2")), tmp_path, 64, 50)
    for path in [path for path in tmp_path.rglob("*") if path.is_file()]:
        assert b"hunter2" not in path.read_bytes() and b"2retnuh" not in path.read_bytes(), path
    with pytest.raises(ValueError, match=r"secret.*`env=`"):
        resume(tmp_path)
    assert same_weights(resume(tmp_path, env := make("other")), tiny(DQN, make("hunter2")).learn(64))
    assert env.unwrapped.connection == {"address": "db://me:other@host/x", "header": b"Bearer rehto"}


def test_each_of_several_environments_keeps_its_own_secret(tmp_path):
    def make(*keys):
        return DummyVecEnv([lambda key=key: Remote("db://host/x", key) for key in keys])

    crashed(tiny(DQN, make("hunter2", "hunter3")), tmp_path, 64, 50)
    assert not any(b"hunter" in path.read_bytes() for path in tmp_path.rglob("*.*"))
    assert resume(tmp_path, make("first", "second")).env.get_attr("api_key") == ["first", "second"]
