"""The op record, array intake, dtypes and what all losses share."""
