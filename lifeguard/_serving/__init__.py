"""What a server needs above calls: `adopt`, `Slot` and `Cache`."""
