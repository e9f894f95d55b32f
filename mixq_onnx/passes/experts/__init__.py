"""These passes bring every form of a mixture of experts into one, and spell that out as ordinary layers."""
