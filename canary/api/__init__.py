"""The Python API, whose names `canary` itself exports."""
