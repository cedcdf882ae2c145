"""What this process does with its packs, its vendor and their locks."""
