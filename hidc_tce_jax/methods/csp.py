"""CSP: Nayak, Yu and Bach, "Learning to Compose Soft Prompts", ICLR 2023.

Each attribute and object is a word that is learnt. The context and both towers are frozen.
"""

import dataclasses

from hidc_tce_jax.methods._soft_prompts import PromptSettings, SoftPrompts
from hidc_tce_jax.settings import at_least


@dataclasses.dataclass(frozen=True)
class CSPSettings(PromptSettings):
    dropout: float = at_least(0, below=1, default=0.3)  # On the table of names.


class CSP(SoftPrompts):
    Settings = CSPSettings
    learns_context, learns_names = False, True
