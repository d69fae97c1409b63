import os

import coracle
import pytest

IS_FULL = bool(os.environ.get("CORACLE_TEST_FULL"))


def pytest_configure(config):
    config.addinivalue_line("markers", "full: runs only under `cargo xtask test --full`")


def pytest_collection_modifyitems(items):
    if not IS_FULL:
        items[:] = [it for it in items if not it.get_closest_marker("full")]


def pytest_runtest_logreport(report):
    log = os.environ.get("CORACLE_TEST_FAILURES")
    if report.failed and log:
        message = " ".join(str(getattr(report.longrepr, "reprcrash", report.longrepr)).split())
        with open(log, "a", encoding="utf-8") as file:
            print(f"{report.nodeid}: {message}", file=file)


def require(what, is_there):
    if not is_there:
        is_required = what in os.environ.get("CORACLE_TEST_REQUIRE", "").split(",")
        (pytest.fail if is_required else pytest.skip)(f"it needs {what}")


@pytest.fixture(scope="session")
def gpu():
    require("gpu", any(it.startswith("gpu") for it in coracle.devices()))
    return "gpu"


@pytest.fixture(params=["cpu", "gpu"])
def device(request):
    return request.getfixturevalue("gpu") if request.param == "gpu" else "cpu"
