"""HySparK: masked pre-training of a hybrid 3D encoder (Tang et al., 2024, arXiv:2408.05815)."""
