"""SAT: segmentation from text prompts (Zhao et al., 2025, arXiv:2312.17183)."""
