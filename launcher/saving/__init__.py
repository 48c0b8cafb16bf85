"""Which step can be saved, by whom, and when. The leader decides; heirs keep the evidence too."""
