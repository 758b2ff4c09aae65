import hotset
import pytest


@pytest.fixture(scope="session")
def model():
    return hotset.Model("EleutherAI/pythia-14m")
