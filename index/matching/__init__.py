"""When two faces match: thresholds, penalties for poor faces, and their calibration."""
