"""From files of any format to JSON values, one a record."""
