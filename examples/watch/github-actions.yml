# Save as .github/workflows/canary.yml. Set the variables CANARY_SOURCE (a git URL of this
# project, with a tag) and LLM_URL, and the secret CANARY_API_KEY. For a schedule, use the watch.
name: canary

on:
  deployment_status:
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency: canary

jobs:
  probe:
    # After a deploy that succeeded, or on a pull request that is given the secret: not a fork's.
    if: >-
      (github.event_name != 'deployment_status' || github.event.deployment_status.state == 'success')
      && !github.event.pull_request.head.repo.fork
    runs-on: ubuntu-latest
    timeout-minutes: 70
    env:
      CANARY_SOURCE: ${{ vars.CANARY_SOURCE }}
      LLM_URL: ${{ vars.LLM_URL }}
    steps:
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install "git+$CANARY_SOURCE"
      # The default probe. `canary scan URL --dry-run` says what budget your engine needs.
      - run: canary scan "$LLM_URL" --wait 5m --time-limit 1h --budget 20M --out run
        env:
          CANARY_API_KEY: ${{ secrets.CANARY_API_KEY }}
      - if: failure() || success()
        run: canary report run --format junit --out run/junit.xml
      - if: failure() || success()
        uses: actions/upload-artifact@v4
        with:
          name: canary-run
          path: run
