"""ACE-LoRA: a frozen image-text model, adapted to one domain on images and their reports."""
