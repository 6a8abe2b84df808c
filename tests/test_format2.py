"""What users stored with format 2. The files in `format2/` were written by commit 051e151."""

from pathlib import Path

import pytest

import canary

STORED = Path(__file__).parent / "format2"


@pytest.mark.parametrize("history", sorted(STORED.glob("*/history.jsonl")), ids=str)
def test_a_run_opens_whole(history):
    assert len(canary.load(history).requests()) == history.read_text().count('"event":"request"')
