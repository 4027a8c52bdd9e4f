import pytest

from elastrain import Client, UnavailableError
from elastrain.sdk import session


@pytest.fixture
def answered(monkeypatch):
    """A client whose cluster has answered once, and so is given time for a restart."""
    monkeypatch.setattr(session, "_FIRST_CONTACT_SECONDS", 0)
    with Client("127.0.0.1:1", "token") as connected:
        connected._session.call(lambda request: None, None)
        yield connected


def failing_twice(message):
    errors = [UnavailableError(message)] * 2

    def call(request):
        if errors:
            raise errors.pop()
        return "reply"

    return call


def test_a_restart_is_waited_for_but_not_in_silence(answered, caplog):
    assert answered._session.call(failing_twice("Nothing answers."), None) == "reply"
    assert caplog.messages == ["Nothing answers. Trying again for up to 2m."]


def test_a_full_disk_is_not_waited_for(answered):
    with pytest.raises(UnavailableError, match="disk is full"):
        answered._session.call(
            failing_twice("The job manager cannot use its database: database or disk is full."), None
        )
