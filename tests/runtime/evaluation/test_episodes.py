import pytest

from taktd.robots import Client, ModelError
from taktd.robots.errors import failure
from taktd.runtime.evaluation.episodes import Cell, run_episode
from taktd.runtime.launch import launch_daemon


class Counting(Client):
    requests, fails_at = 0, None

    def predict(self, observation, **options):
        self.requests += 1
        if self.requests == self.fails_at:
            raise failure("device_error", "the GPU has failed")
        return super().predict(observation, **options)


def test_every_request_is_counted_and_a_daemons_failure_is_not_the_policys(simulator):
    from taktd.robots.sim.robot import SimRobot

    with launch_daemon([]) as daemon, Counting(daemon.endpoint, 60) as client, SimRobot() as robot:
        description = client.describe_model()
        cell = Cell(description["name"], "fp32", "static", "none", "async", 8, 12)
        assert run_episode(robot, client, description, cell, 0).chunks == client.requests
        client.fails_at = client.requests + 2
        with pytest.raises(ModelError, match="the GPU has failed"):
            run_episode(robot, client, description, cell, 0)
