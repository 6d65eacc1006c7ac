import pytest
from drill import drill

from unalike.engine.server.coordinator import RoundServer

__all__ = ["drill"]


@pytest.fixture
def unfinished(go, tmp_path, monkeypatch):
    """Start a run, and press Ctrl-C as the round `at` begins."""

    def unfinished(source, at=2, **settings):
        begin = RoundServer.begin

        def interrupted(simulation, round):
            if round == at:
                raise KeyboardInterrupt
            begin(simulation, round)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(RoundServer, "begin", interrupted)
            go(source, out=tmp_path / "out", **settings)
        return tmp_path / "out"

    return unfinished
