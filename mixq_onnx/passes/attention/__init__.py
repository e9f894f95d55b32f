"""This package finds attention, reduces it to one neutral form, and lowers that to a MixQ node."""
