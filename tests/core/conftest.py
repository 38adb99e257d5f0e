import pytest

from lifeguard import Handle


class Graveyard(list):
    """Makes handles whose value is their name, and lists the destroyed ones in order."""

    def __call__(self, name, **options):
        return Handle(name, self.append, name=name, **options)


@pytest.fixture
def gone():
    return Graveyard()
