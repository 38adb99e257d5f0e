"""What differs by system, Python version or gevent. Nothing here knows of handles."""
