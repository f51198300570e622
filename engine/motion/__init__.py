"""Motion between frames, estimated outside the mattes and interpolated inside them."""
