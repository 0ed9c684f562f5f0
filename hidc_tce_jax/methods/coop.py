"""CoOp: Zhou et al., "Learning to Prompt for Vision-Language Models", IJCV 2022.

The words before a pair's two names are learnt. The names and both towers are frozen.
"""

from hidc_tce_jax.methods._soft_prompts import PromptSettings, SoftPrompts


class CoOp(SoftPrompts):
    Settings = PromptSettings
    learns_context, learns_names = True, False
