import subprocess
import sys

import pytest

PROGRAM = """
import os, signal, threading, accy
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
loop = accy.jit(lambda x, least: accy.while_loop(lambda x: {test}, lambda x: x * 0.5, x))
x = accy.ones({length})
assert loop(x, 0.2).max() == 0.125
threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
try:
    loop(x, -1.0)
except KeyboardInterrupt:
    print("interrupted", loop(x, 0.2).max())
"""


@pytest.mark.parametrize(
    ("test", "length"), [("x[0] > least", 2), ("x.max() > least", 1000)], ids=["in a kernel", "of kernels"]
)
def test_ctrl_c_ends_an_endless_loop(test, length):
    program = PROGRAM.format(test=test, length=length)
    finished = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    assert finished.stdout.split() == ["interrupted", "0.125"], finished.stderr
