"""In a fresh process, since what glibc keeps depends on all that came before."""

import platform
import subprocess
import sys

import pytest

PROGRAM = """
import re, torch
from keyfold.support.memory import keeping_all_freed_memory

def resident_after_a_large_block():
    torch.ones(200 << 20, dtype=torch.uint8)
    return int(re.search(r"VmRSS:\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10

before = resident_after_a_large_block()
with keeping_all_freed_memory():
    inside = resident_after_a_large_block()
print(inside - before, resident_after_a_large_block() - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is tuned")
def test_a_freed_block_is_kept_while_training_and_given_back_afterwards():
    inside, after = map(int, subprocess.check_output([sys.executable, "-c", PROGRAM]).split())
    assert inside > 190 and after < 20
