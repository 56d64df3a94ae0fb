"""What users do to a gallery: import, label, delete, erase, export, and the audit log."""
