"""Short seeded versions of the chaos benchmark."""

from benchmarks.fleet import chaos


def test_kills_and_hang_ups_cost_no_bit_and_leave_nothing_over():
    figures = chaos.kills(requests=800, every=0.4, seed=1)
    assert set(figures["outcomes"]) - {"failed: replica_failure"} == {"right", "cancelled"}
    # Only a request that met three deaths may fail, and each has counted two failovers before.
    assert figures["outcomes"].get("failed: replica_failure", 0) <= figures["failovers"] // 2
    assert figures["kills"] and figures["failovers"]
    assert figures["left over"] == {}


def test_scaling_up_and_down_under_load_fails_no_request():
    figures = chaos.scaling(rounds=2, seed=1)
    assert (set(figures["outcomes"]), figures["left over"]) == ({"right"}, {})
