"""This package converts an fp32 model to fp16 or bf16, and keeps in fp32 what those can't hold."""
