"""An isolation test for your own suite: LLM_URL=http://localhost:8000 pytest test_isolation.py"""

import os


def test_tenants_are_isolated(canary_scan):
    canary_scan(os.environ["LLM_URL"], budget="20M")
