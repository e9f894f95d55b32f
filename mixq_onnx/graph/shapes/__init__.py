"""This package proves facts about shapes that are only known at run time."""
