"""The shipped axioms and rules, as `*.rules` text files beside this module."""
