"""The smoothers and their constructors."""
