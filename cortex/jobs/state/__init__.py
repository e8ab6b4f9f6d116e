"""What is stored, and sent through queues. All processes agree through this alone."""
