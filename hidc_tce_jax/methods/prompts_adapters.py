"""Prompts and adapters: the base model of Yan and Feng, "TOMCAT", NeurIPS 2025.

The context and the names are both learnt, with one cross-entropy. The config puts adapters into
the image tower.
"""

from hidc_tce_jax.methods._soft_prompts import SoftPrompts
from hidc_tce_jax.methods.csp import CSPSettings


class PromptsAdapters(SoftPrompts):
    Settings = CSPSettings
    learns_context = learns_names = True
