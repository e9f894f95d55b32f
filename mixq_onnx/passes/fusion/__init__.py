"""This package joins MixQ nodes with each other and with their neighbours, which no runtime does for a custom op."""
