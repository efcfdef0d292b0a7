import subprocess
import sys

from taktd.telemetry.latency import percentiles_ms
from taktd.telemetry.memory import resident_memory


def test_percentiles_are_by_nearest_rank():
    assert percentiles_ms(range(200, 0, -1)) == {"p50": 100, "p99": 198}
    assert percentiles_ms([3.0, 1.0, 2.0]) == {"p50": 2, "p99": 3}
    assert percentiles_ms([]) == {"p50": None, "p99": None}


def test_memory_is_unknown_and_not_zero_without_proc(tmp_path):
    assert resident_memory(tmp_path / "absent") == {"resident_bytes": None, "peak_resident_bytes": None}


def test_peak_memory_remembers_what_was_freed():
    script = """
from taktd.telemetry.memory import resident_memory
len(b"x" * 200_000_000)
memory = resident_memory()
print(memory["peak_resident_bytes"] - memory["resident_bytes"])
"""
    assert 190e6 < int(subprocess.check_output([sys.executable, "-c", script])) < 210e6
