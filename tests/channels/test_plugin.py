"""A package that registers nothing but a transport."""

PLUGIN = """
from halden.backend import hookimpl
from halden.backend.transports import HostCommunicator, Transport

API_VERSION = 1


class Negator(HostCommunicator):
    def reduces(self, dtype, op):
        return op == "sum"

    def exchange(self, parts, check):
        for part in parts:
            part.dst[...] = -sum(other.src for other in parts)


class Pairs(Transport):
    name = "pairs"

    def refusal(self, team):
        return None if team.size == 2 else "it is for two"

    def connect(self, team):
        return Negator()


class Usurper(Pairs):
    name = "portable"


@hookimpl
def halden_register_transports(register):
    register(Pairs())
    register(Usurper())
"""

PROGRAM = """
    import halden as hal

    for size, op in [(2, "sum"), (2, "max"), (3, "sum")]:
        channels = hal.channels(["cpu"] * size)
        arrays = [hal.array([channel.rank + 1], device="cpu") for channel in channels]
        for channel, x in zip(channels, arrays):
            channel.all_reduce(x, x, op)
        print(channels[0].transport, *(x.numpy()[0] for x in arrays))
    print(*(driver.reason for driver in hal.drivers() if driver.name == "pairs"))
"""


def test_a_plugins_transport_carries_what_it_accepts(run_child, tmp_path):
    (tmp_path / "pairs.py").write_text(PLUGIN)
    record = tmp_path / "pairs-1.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: pairs\nVersion: 1\n")
    (record / "entry_points.txt").write_text("[halden.drivers]\npairs = pairs\n")
    *results, problem = run_child(PROGRAM).stdout.splitlines()
    assert results == ["pairs -3 -3", "pairs 2 2", "portable 6 6 6"]
    assert "the transport name 'portable' is already taken" in problem
