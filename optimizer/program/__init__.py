"""A model as equations between named values, and changes to those equations."""
