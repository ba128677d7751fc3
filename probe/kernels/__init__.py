"""Fused statistics over host memory, shared by every framework."""
