import pytest
import torch
from hypothesis import HealthCheck, settings

from hostadam._overlap import guard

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
    guard.settle_all()


@pytest.fixture
def double():
    """The driver's test double. One process cannot use both it and a real driver."""
    if torch.cuda.is_available():
        pytest.skip("runs on the test double only")
    import driver_double

    driver_double.configure()
    yield driver_double
    assert driver_double.counts().violations == 0
    driver_double.configure()


@pytest.fixture
def to_gpu(request):
    """Copies a tensor to a real GPU if there is one, and otherwise to the double's."""
    if torch.cuda.is_available():
        return lambda tensor, device=0: tensor.to(f"cuda:{device % torch.cuda.device_count()}")
    double = request.getfixturevalue("double")
    double.configure(download_jitter_us=20, upload_jitter_us=20)
    return lambda tensor, device=0: double.adopt(tensor.clone(), device)


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def place(request):
    """Copies a tensor, strides and all, to the device under test."""
    return torch.clone if request.param == "cpu" else request.getfixturevalue("to_gpu")


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def move(request):
    """Moves a model to the device under test. On the double, its weights arrive late."""
    if request.param == "cpu":
        return lambda model: model
    if torch.cuda.is_available():
        return torch.nn.Module.cuda
    double = request.getfixturevalue("double")
    double.configure(download_jitter_us=30, upload_jitter_us=200)
    return double.move


@pytest.fixture
def machine(tmp_path, monkeypatch):
    from machines import Machine

    return Machine(tmp_path, monkeypatch)
