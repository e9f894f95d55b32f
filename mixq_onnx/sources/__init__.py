"""Models as users name them: a file, a folder, or a repository on the Hugging Face Hub."""
