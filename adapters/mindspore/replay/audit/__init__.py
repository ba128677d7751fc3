"""What the audit needs of MindSpore."""
