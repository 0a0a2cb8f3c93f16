"""This package's own IMPALA and APPO."""
