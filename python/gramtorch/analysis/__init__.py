"""What people do with scores: selecting documents, and reports to look at."""
