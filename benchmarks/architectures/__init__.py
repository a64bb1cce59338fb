"""Standard architectures in idiomatic Flax or Equinox, each with a PyTorch port."""
