"""This package rounds a planned layer's weights into the tensors that its node stores."""
