"""Preloads modules in the fork server, so that hundreds of launches need not import them."""

from importlib import import_module

MODULES = """
    medloom.cli medloom.commands.train medloom.engine.joining
    medloom.methods.ace_lora.method medloom.methods.sat.method medloom.methods.byol.method
    torch._dynamo timm matplotlib.figure sklearn.linear_model
    transformers.models.bert.modeling_bert transformers.models.auto.tokenization_auto
"""

for name in MODULES.split():
    import_module(name)
