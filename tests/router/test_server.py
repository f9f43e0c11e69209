import resource

import pytest

from logitline import server


@pytest.mark.parametrize(
    ("hard", "unstated", "expected"),
    [(4096, 4096, 4096), (resource.RLIM_INFINITY, 2**20, 65_536), (resource.RLIM_INFINITY, 24_576, 10_240)],
)
def test_open_files_are_raised_as_far_as_the_system_allows(monkeypatch, hard, unstated, expected):
    limits = [(256, hard)]

    def setrlimit(_, wanted):
        if wanted[0] > unstated:
            raise ValueError("not allowed to raise maximum limit")
        limits.append(wanted)

    monkeypatch.setattr(resource, "getrlimit", lambda _: limits[-1])
    monkeypatch.setattr(resource, "setrlimit", setrlimit)
    server._allow_many_connections()
    assert limits[-1] == (expected, hard)
