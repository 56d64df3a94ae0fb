"""What the flows share: Prefect's tasks, progress, and a writer's housekeeping."""
