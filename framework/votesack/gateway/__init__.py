"""`serve`: OpenAI's protocol around the runtime."""
