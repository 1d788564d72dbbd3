"""What sits on top of an encoder. A head relies only on the `Encoder` interface."""
