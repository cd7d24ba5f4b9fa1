"""Model configuration, layers and the one language-model class."""
