import re
import subprocess
import sys

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="needs a cap on the address space")
def test_every_reader_loads_or_refuses_damaged_files_within_a_memory_cap():
    done = subprocess.run([sys.executable, "-m", "data.fuzzing", "200"], capture_output=True, text=True, check=True)
    assert "FAULT" not in done.stdout
    # Both outcomes, or the files would not be reaching the readers' depths.
    assert len(re.findall(r": [1-9]\d* loaded, [1-9]\d* refused", done.stdout)) == 7
