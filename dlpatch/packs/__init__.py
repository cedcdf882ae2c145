"""What an author declares: packs and their patches."""
