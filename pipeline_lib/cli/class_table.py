"""Formats a table that has one row per class, for a terminal."""

from pipeline_lib.photos import escape_control_characters


def format_class_table(headings: list[str], cells_by_class: dict[str, list[str]]) -> list[str]:
    """Return the lines of a table with the class names in its first column. The cells are already padded."""
    from rich.cells import cell_len, set_cell_size

    rows = [("class", headings)]
    rows += [(escape_control_characters(name), cells) for name, cells in cells_by_class.items()]
    name_width = max(cell_len(name) for name, _ in rows)
    return ["  ".join([set_cell_size(name, name_width), *cells]).rstrip() for name, cells in rows]
