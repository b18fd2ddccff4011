"""Reading CSV files and workbooks as people save them, and writing workbooks."""
