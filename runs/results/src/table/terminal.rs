//! A sheet as aligned text that fits a width.

use unicode_width::UnicodeWidthStr;

use super::sheet::{Column, Sheet};
use store::{grid, printable};

/// The spaces between two columns of [`grid`].
const GAP: usize = 2;
/// Text is never wrapped to less than this.
const NARROWEST: usize = 6;

pub fn render(sheet: &Sheet, width: Option<usize>) -> String {
    let width = width.unwrap_or(usize::MAX);
    let blocks: Vec<String> = (blocks(sheet, width).iter())
        .map(|figures| block(sheet, figures, width))
        .collect();
    let note = |note: &String| textwrap::fill(&printable(note), width) + "\n";
    blocks.join("\n") + &sheet.notes.iter().map(note).collect::<String>()
}

/// All figures side by side if they fit; or else each group apart, cut where it must be.
fn blocks(sheet: &Sheet, width: usize) -> Vec<&[Column]> {
    let fits = |figures: &[Column]| total(&widths(&sheet.keys, figures)) <= width;
    if sheet.figures.is_empty() || fits(&sheet.figures) {
        return vec![&sheet.figures];
    }
    let mut blocks = Vec::new();
    for mut rest in sheet.groups() {
        while !rest.is_empty() {
            let can_cut = |&at: &usize| rest.get(at).is_none_or(|next| !next.attached);
            // A block holds more than the count of runs, even if the labels must be wrapped for it.
            let least = rest.len().min(if rest[0].name == "n" { 2 } else { 1 });
            let mut cuts = (least..=rest.len()).filter(can_cut);
            let first = cuts.next().unwrap_or(rest.len());
            let cut = cuts.take_while(|&at| fits(&rest[..at])).last();
            let (block, later) = rest.split_at(cut.unwrap_or(first));
            blocks.push(block);
            rest = later;
        }
    }
    blocks
}

/// Each column's title, which only the first of a group has, its name and its fields.
fn texts<'a>(
    keys: &'a [Column],
    figures: &'a [Column],
) -> impl Iterator<Item = (&'a str, &'a Column)> {
    let mut last = "";
    keys.iter().chain(figures).map(move |column| {
        let is_first = std::mem::replace(&mut last, &column.group) != column.group;
        (if is_first { &*column.group } else { "" }, column)
    })
}

fn lines<'a>((title, column): (&'a str, &'a Column)) -> impl Iterator<Item = String> {
    let fields = column.fields.iter().map(|field| &*field.text);
    [title, &column.name]
        .into_iter()
        .chain(fields)
        .map(printable)
}

fn widths(keys: &[Column], figures: &[Column]) -> Vec<usize> {
    let widest = |column| lines(column).map(|text| text.width()).max().unwrap_or(0);
    texts(keys, figures).map(widest).collect()
}

fn total(widths: &[usize]) -> usize {
    widths.iter().sum::<usize>() + GAP * widths.len().saturating_sub(1)
}

/// Wraps the widest columns until the block fits, so that no text is lost.
fn block(sheet: &Sheet, figures: &[Column], width: usize) -> String {
    let mut widths = widths(&sheet.keys, figures);
    while total(&widths) > width
        && let Some(widest) = widths
            .iter_mut()
            .max()
            .filter(|widest| **widest > NARROWEST)
    {
        *widest -= 1;
    }
    let columns: Vec<Vec<String>> = texts(&sheet.keys, figures)
        .map(|column| lines(column).collect())
        .collect();
    let mut rows = Vec::new();
    for row in usize::from(!sheet.has_groups())..sheet.rows() + 2 {
        let wrapped: Vec<_> = (columns.iter().zip(&widths))
            .map(|(column, &width)| textwrap::wrap(&column[row], width.max(1)))
            .collect();
        let is_footer = row >= sheet.rows() + 2 - sheet.footer;
        if is_footer && columns[1..].iter().all(|column| column[row].is_empty()) {
            continue;
        }
        for line in 0..wrapped.iter().map(Vec::len).max().unwrap_or(0) {
            let text =
                |parts: &Vec<_>| parts.get(line).map(ToString::to_string).unwrap_or_default();
            rows.push(wrapped.iter().map(text).collect());
        }
    }
    grid(rows)
}
