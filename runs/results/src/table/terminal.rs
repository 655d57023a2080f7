//! Renders a table as aligned text that fits a terminal's width.

use diagnostic::printable;

use super::text_table::{Column, TextTable};
use crate::columns::{column_widths, grid, total_width};

/// No column is wrapped to less than this width.
const MIN_WRAP_WIDTH: usize = 6;

/// The table and its notes as text, split into blocks of columns that fit `width`.
pub fn render(table: &TextTable, width: Option<usize>) -> String {
    let width = width.unwrap_or(usize::MAX);
    let blocks = split_into_blocks(table, width);
    let blocks = blocks.iter().map(|block| render_block(table, block, width));
    let mut text = Vec::from_iter(blocks).join("\n");
    for note in &table.notes {
        text += &textwrap::fill(&printable(note), width);
        text.push('\n');
    }
    text
}

/// Splits the value columns into blocks that are printed one below the other, each with the key
/// columns. If the columns do not all fit, each group starts a block, and is split further if needed.
fn split_into_blocks(table: &TextTable, width: usize) -> Vec<&[Column]> {
    let fits = |values| total_width(&column_widths(&rows(table, values))) <= width;
    if width == usize::MAX || table.values.is_empty() || fits(&table.values) {
        return vec![&table.values];
    }
    let mut blocks = Vec::new();
    for mut rest in table.groups() {
        while !rest.is_empty() {
            let can_split = |&at: &usize| rest.get(at).is_none_or(|next| !next.keep_with_previous);
            // The count of runs never gets a block to itself, even if the labels must then wrap.
            let min_columns = rest.len().min(if rest[0].name == "n" { 2 } else { 1 });
            let mut splits = (min_columns..=rest.len()).filter(can_split);
            let shortest = splits.next().unwrap_or(rest.len());
            let longest = splits.take_while(|&at| fits(&rest[..at])).last();
            let (block, remainder) = rest.split_at(longest.unwrap_or(shortest));
            blocks.push(block);
            rest = remainder;
        }
    }
    blocks
}

/// The rows of one block, with control characters escaped: the groups' titles if there are any, the
/// columns' names, and the fields.
fn rows(table: &TextTable, values: &[Column]) -> Vec<Vec<String>> {
    let columns = || table.keys.iter().chain(values);
    let mut rows = Vec::new();
    if table.has_groups() {
        let mut titles = vec![String::new(); table.keys.len()];
        for group in values.chunk_by(|a, b| a.group == b.group) {
            titles.push(printable(&group[0].group));
            titles.resize(titles.len() + group.len() - 1, String::new());
        }
        rows.push(titles);
    }
    rows.push(columns().map(|column| printable(&column.name)).collect());
    for row in 0..table.row_count() {
        let fields = columns().map(|column| printable(&column.fields[row].text));
        rows.push(fields.collect());
    }
    rows
}

/// Renders one block. The widest columns are wrapped until the block fits, so no text is lost.
fn render_block(table: &TextTable, values: &[Column], width: usize) -> String {
    let mut rows = rows(table, values);
    let mut widths = column_widths(&rows);
    while total_width(&widths) > width
        && let Some(widest) = widths.iter_mut().max()
        && *widest > MIN_WRAP_WIDTH
    {
        *widest -= 1;
    }
    if table.has_footer {
        rows.pop_if(|footer| footer[1..].iter().all(String::is_empty));
    }
    let mut lines = Vec::new();
    for row in &rows {
        let wrapped = row.iter().zip(&widths);
        let wrapped: Vec<_> = wrapped
            .map(|(text, &width)| textwrap::wrap(text, width.max(1)))
            .collect();
        for line in 0..wrapped.iter().map(Vec::len).max().unwrap_or(0) {
            let parts = wrapped.iter().map(|parts| parts.get(line).cloned());
            lines.push(parts.map(|part| part.unwrap_or_default().into()).collect());
        }
    }
    grid(lines)
}
