"""All that knows Hugging Face models."""
