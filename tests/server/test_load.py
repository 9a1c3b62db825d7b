import pytest

from bench.serving import load


@pytest.mark.slow
def test_no_reply_is_wrong_among_bad_requests_and_clients_that_leave(model):
    assert load(str(model), requests=300, clients=16).outcomes == {"right": 210, "abandoned": 60, "refused": 30}
