import pytest
import torch
from hypothesis import HealthCheck, settings

from hostadam._weights.guard import GUARD

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
    yield
    GUARD.wait_and_rest()


@pytest.fixture
def to_gpu(late_copies):
    late_copies(20, 20)
    return lambda tensor, device=0: tensor.to(f"cuda:{device % torch.cuda.device_count()}")


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def place(request):
    """Copies a tensor, strides and all, to the device under test."""
    return torch.clone if request.param == "cpu" else request.getfixturevalue("to_gpu")


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def move(request, late_copies):
    """Moves a model to the device under test. On the simulated GPU, its weights arrive late."""
    late_copies(30, 200)
    return lambda model: model.to("cpu" if request.param == "cpu" else "cuda")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    from machines import Machine

    return Machine(tmp_path, monkeypatch)
