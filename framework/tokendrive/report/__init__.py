"""Comparisons, pictures and the report page, made from saved evaluations."""
