"""The HTTP server that speaks OpenAI's chat completions: a thin driver of the live ensemble."""
