"""OpenAI chat completions, which Workers AI also serves under `/ai/v1`."""

from canary.wire.dialects.openai import openai_dialect

CHAT = openai_dialect(
    "chat", "/chat/completions", lambda text: {"messages": [{"role": "user", "content": text}]}
)
