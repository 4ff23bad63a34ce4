"""What one optimizer step is made of, and what it logs and costs."""
