"""A model's tensors and their first values: initialization, pretrained files and Hugging Face's models."""
