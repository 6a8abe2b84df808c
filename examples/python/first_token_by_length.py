"""Finds the faulty window and tabulates the cliff: python first_token_by_length.py URL"""

import sys

import canary

run = canary.scan(sys.argv[1], probe="threshold", budget="50M")
trials = run.requests().query("purpose == 'probe'")
print(trials.groupby(["tokens", "reading"]).first_token.min().to_string())
print(f"{run.verdict}; the report is {run.path / 'report.html'}")
sys.exit(run.exit_code)
