# Save as .github/workflows/canary.yml. Set the variables CANARY_SOURCE (a git URL of this
# project, with a tag) and LLM_URL, and the secret CANARY_API_KEY.
name: canary

on:
  schedule:
    - cron: "17 * * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency: canary

jobs:
  probe:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    env:
      CANARY_SOURCE: ${{ vars.CANARY_SOURCE }}
      LLM_URL: ${{ vars.LLM_URL }}
    steps:
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install "git+$CANARY_SOURCE"
      # A runner keeps no state, so disable this workflow after a leak: it would probe again.
      - run: canary scan "$LLM_URL" --probe quick --pool 681280 --budget 2.5M --out run
        env:
          CANARY_API_KEY: ${{ secrets.CANARY_API_KEY }}
      - if: failure() || success()
        run: canary report run --format junit --out run/junit.xml
      - if: failure() || success()
        uses: actions/upload-artifact@v4
        with:
          name: canary-run
          path: run
