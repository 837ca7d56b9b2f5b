"""Reads sensor logs as loggers write them. Start at `reader.Log`, which drives the rest.

1. `text` cuts a file into blocks of whole UTF-8 lines.
2. `layout` and `header` find a table's separator and column names from its first lines.
3. `delimited`, `json_records`, `line_formats` or `parquet` makes a `frame.Frame` of each block.
4. `time_columns` finds the time, and `clock` gives each row its seconds.

A reader can resume where it stopped, and holds one block at a time, whatever the file's size.
"""
