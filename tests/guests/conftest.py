import pytest

from harness import ROOT


@pytest.fixture(scope="session")
def build_env():
    """Rust guests share one target folder, so that the bindings generator is compiled once."""
    return {"CARGO_TARGET_DIR": str(ROOT / "plugins/target")}
