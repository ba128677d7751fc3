"""Code for distributed jobs."""
