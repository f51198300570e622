"""The tracker of Le (2019, chapter 3): a network trained on the shot, and mask propagation."""
