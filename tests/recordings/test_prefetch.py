import subprocess
import sys

ABANDONING = """
from modeld.recordings.reader import prefetched
ahead = prefetched(number for number in range(1000))
print(next(ahead))
"""


def test_a_process_ends_though_it_never_closed_the_generator():
    assert subprocess.run([sys.executable, "-c", ABANDONING], capture_output=True, timeout=30).stdout == b"0\n"
