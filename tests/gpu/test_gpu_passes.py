"""The arithmetic of the script that counts passes over memory."""

import importlib
from pathlib import Path

import pytest

PROGRAM = """
%corner (p: bf16[8,64]) -> f32[8,4] {
  %p = bf16[8,64]{1,0} parameter(0)
  %wide = f32[8,64]{1,0} convert(%p)
  ROOT %cut = f32[8,4]{1,0} slice(%wide), slice={[0:8], [0:4]}
}

%square (q: bf16[8,64]) -> (bf16[8,64], pred[8,64]) {
  %q = bf16[8,64]{1,0} parameter(0)
  %product = bf16[8,64]{1,0} multiply(%q, %q)
  %less = pred[8,64]{1,0} compare(%q, %product), direction=LT
  ROOT %both = (bf16[8,64]{1,0}, pred[8,64]{1,0}) tuple(%product, %less)
}

ENTRY %main (x: bf16[8,64]) -> f32[] {
  %x = bf16[8,64]{1,0} parameter(0)
  LAUNCH
}
"""


@pytest.mark.parametrize(
    ("launch", "read", "written"),
    [
        ("%y = f32[8,4]{1,0} fusion(%x), kind=kLoop, calls=%corner", 8 * 4 * 2, 8 * 4 * 4),
        ("%y = (bf16[8,64]{1,0}, pred[8,64]{1,0}) fusion(%x), calls=%square", 1024, 1024 + 512),
        ('ROOT %y = f32[] custom-call(%x, %x), custom_call_target="kernel"', 1024, 4),
        ("%y = bf16[512]{0} bitcast(%x)", 0, 0),
    ],
)
def test_bytes_moved(launch, read, written, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples" / "benchmarks")
    script = importlib.import_module("hlo_traffic")
    assert script.bytes_moved(PROGRAM.replace("LAUNCH", launch)) == read + written
