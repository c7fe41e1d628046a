import pytest

from sb3_extra.common.saving.secrets import find_secrets, redact, without_secrets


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


def test_the_tasks_own_arguments_stay():
    arguments = {"obs_key": "state", "max_tokens": 5, "use_key": True, "keys": ["a"], "url": "ssh://git@host:22/x?a=b"}
    assert without_secrets(arguments) == arguments and not find_secrets(arguments)


def test_the_rest_of_a_url_stays():
    assert redact("--storage=postgresql://db:db@host/x") == "--storage=postgresql://db:***@host/x"
    assert redact("--storage=postgresql:///db?password=x&user=me") == "--storage=postgresql:///db?password=***&user=me"
