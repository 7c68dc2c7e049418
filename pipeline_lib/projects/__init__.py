"""DVC projects: their creation and upgrade, and the steps that the pipeline's stages run."""
