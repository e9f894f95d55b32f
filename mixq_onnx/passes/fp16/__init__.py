"""This package converts an fp32 model to fp16."""
