"""OpenAI completions: a bare prompt, with no chat template."""

from canary.wire.dialects.openai import openai_dialect

COMPLETIONS = openai_dialect("completions", "/completions", lambda text: {"prompt": text})
