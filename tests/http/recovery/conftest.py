import pytest


@pytest.fixture(params=["middleware", "dependency"])
def dependency(request):
    return request.param == "dependency"
