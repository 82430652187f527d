"""The next-word families: the LSTM and Hugging Face's causal language models."""
