"""Classification of images or volumes, by fine-tuning an encoder or by a linear probe."""
