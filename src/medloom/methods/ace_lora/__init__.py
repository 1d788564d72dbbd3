"""ACE-LoRA: a frozen image-text model, adapted to one domain by its reports."""
