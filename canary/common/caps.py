"""The largest input that canary takes. Each is well above real use."""

MB = 1024 * 1024

PROMPT_TOKENS = 100_000_000
TENANTS = 10_000
REQUESTS = 200_000
RESPONSE_BYTES = 8 * MB
METRICS_BYTES = 256 * MB
SETTINGS_BYTES = 1 * MB
HISTORY_BYTES = 512 * MB
LOG_LINE_CHARS = 128 * 2**20
REQUEST_BYTES = 8 * MB  # of --request
